import pytest

from packhorse.diagnostics import definitions
from packhorse.diagnostics.model import Judging, ParameterType, Step
from packhorse.diagnostics.testxml import read_tests
from packhorse.model.errors import InvalidRequest
from tests.support import corpus

FULL = """<DiagnosticTests>
  <DiagnosticTest Name="Caf\u00e9" Alias="cafe" Company="Lab" Suite="S" PassCredential="true">
    <Parameters>
      <Parameter Name="Cups" SwitchName="n" Type="Integer" DefaultValue="2" MinimumValue="1" MaximumValue="4"
                 UseOnlyInStep="PreStep, RunStep" Format="-{0} {1}"/>
    </Parameters>
    <EnvironmentVariables><Variable Name="A" Value="1"/></EnvironmentVariables>
    <RunStep Command="brew" ResultXml="True">
      <Parameters><Parameter Name="hot" Value="yes"/></Parameters>
    </RunStep>
  </DiagnosticTest>
  <DiagnosticTestGroup Alias="all" Title="All"><DiagnosticTest Alias="cafe" Company="Lab"/></DiagnosticTestGroup>
</DiagnosticTests>"""


def test_a_file_gives_its_tests_and_says_what_has_no_effect():
    (test,), notes = read_tests(FULL.encode())
    (cups,) = test.parameters
    assert (test.name, test.env, test.steps[Step.RUN].result_xml) == ("Caf\u00e9", {"A": "1"}, True)
    assert (cups.type, cups.minimum, cups.maximum, cups.steps) == (ParameterType.INTEGER, 1, 4, (Step.PRE, Step.RUN))
    assert definitions.arguments_for(test, Step.RUN, {"Cups": "3"}) == ["-hot:yes", "-n", "3"]
    assert ["PassCredential" in notes[0], "DiagnosticTestGroup" in notes[1]] == [True, True]


@pytest.mark.parametrize(
    "document",
    [
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.replace("RunStep", "runstep").replace("Alias", "ALIAS").replace("Integer", "integer").encode(),
        FULL.replace("<DiagnosticTests>", '<DiagnosticTests xmlns="urn:x" xmlns:i="urn:i" i:at="y">').encode(),
    ],
    ids=["UTF-16", "CRLF", "letter case", "namespaces"],
)
def test_another_spelling_reads_the_same(document):
    assert read_tests(document) == read_tests(FULL.encode())


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('Company="Lab" Suite', 'Company="system" Suite', "Line 2: .*kept for the built-in"),
        ('Alias="cafe" Company="Lab" S', 'Company="Lab" S', "Line 2: .*needs the attribute Alias"),
        ('Command="brew"', 'Comand="brew"', "Line 8: .*Did you mean Command"),
        ('Type="Integer"', 'Type="Float"', "Line 4: Type cannot be 'Float'"),
        ('DefaultValue="2"', 'DefaultValue="7"', "The most is 4"),
        ("</RunStep>", '</RunStep><RunStep Command="x"/>', "only one RunStep"),
        ("</RunStep>", "</RunStep><PosStep/>", "Did you mean PostStep"),
        ("</RunStep>", '</RunStep><AutoGenerateResult TestType="Comparison" ExpectedValue="6"/>', "one of its param"),
        ("RunStep", "PostStep", "needs a RunStep"),
        ("DiagnosticTests", "Job", "expected DiagnosticTests, not Job"),
    ],
)
def test_a_fault_is_refused_with_its_line(old, new, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        read_tests(FULL.replace(old, new).encode())


def test_a_file_written_for_windows_is_read_whole():
    (firmware, speeds), notes = read_tests((corpus.SAMPLES / "diagnostic-tests.xml").read_bytes())
    assert (notes, firmware.judging, firmware.expected) == ([], Judging.COMPARISON, "Firmware")
    assert definitions.arguments_for(firmware, Step.RUN, definitions.values_for(firmware, {})) == ["-Bay:Rear"]
    assert definitions.arguments_for(speeds, Step.POST, {}) == ["-Command", r"& {\\files\tools\fans\chart.ps1}"]


def test_the_published_samples_are_read_whole():
    ((driver,), none), ((ping,), nothing) = (
        read_tests((corpus.folder("jobxml") / f"diag-{name}.xml").read_bytes())
        for name in ("driver-version", "ping-histogram")
    )
    assert (none, nothing, driver.judging, driver.expected) == ([], [], Judging.COMPARISON, "DriverVersion")
    assert definitions.arguments_for(driver, Step.RUN, definitions.values_for(driver, {})) == ["-Network:Private"]
    *flags, script = definitions.arguments_for(ping, Step.POST, {})
    assert (flags, script[:3], script[-1]) == (["-ExecutionPolicy", "Bypass", "-Command"], "& {", "}")
