import sys

import pytest

from packhorse import InvalidRequest, NotFound
from packhorse.soa import loading, registration

PLAIN = 'Service = "café:price"\nPath = "lib"\nMessageResendLimit = 1\n[EnvironmentVariables]\nMixed_Case = "é"\n'


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace("MessageResendLimit", "message_resend_limit").replace('Path = "lib"', 'PATH = ["lib"]').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "Pricing.TOML").write_bytes(data)
    assert registration.find("pricing", str(tmp_path)) == registration.Registration(
        service="café:price",
        path=[str(tmp_path / "lib"), str(tmp_path)],
        message_resend_limit=1,
        environment_variables={"Mixed_Case": "é"},
    )


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "It lacks `Service`"),
        (b"Service = a:b", r"not TOML.*line 1"),
        (b'Service = "a.py"', "must be module:object"),
        (b'Service = "a:b"\nservice = "c:d"', "Service is set twice"),
        (b'Service = "a:b"\nResendLimit = 1', "Did you mean MessageResendLimit"),
        (b'Service = "a:b"\nEndpointNotFoundRetryPeriod = 300000', "EndpointNotFoundRetryPeriod.*in seconds"),
        (b'Service = "a:b"\nEndpointNotFoundRetryPeriod = 0', "> 0"),
        (b'Service = "a:b"\nEnvironmentVariables.DEBUG = true', "value of DEBUG .* in quotes"),
        (b'Service = "caf\xe9:b"', "Save the file as UTF-8"),
        pytest.param(b"#" * 70_000, "at most 64 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, data, problem):
    (tmp_path / "bad.toml").write_bytes(data)
    with pytest.raises(InvalidRequest, match=f"bad.toml: .*{problem}"):
        registration.find("bad", str(tmp_path))


@pytest.mark.parametrize("python", ["python3", "/usr/bin/python3", "venv/bin/python"])
def test_a_relative_python_is_beside_the_file_and_a_variable_may_be_a_number(tmp_path, python):
    (tmp_path / "a.toml").write_text(f'Service = "a:b"\nPython = "{python}"\nEnvironmentVariables.THREADS = 1')
    found = registration.find("a", str(tmp_path))
    assert found.python == python.replace("venv", f"{tmp_path}/venv")
    assert found.environment_variables == {"THREADS": "1"}


def test_the_first_folder_that_has_the_name_wins(tmp_path):
    for file, text in {"a/echo.toml": "a:f", "b/ECHO.toml": "b:f", "b/bad.toml": "", "b/old.config": ""}.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(f'Service = "{text}"')
    path = f'{tmp_path}/gone;; "{tmp_path}/a" ;{tmp_path}/b;'
    assert registration.find("Echo", path).service == "a:f"
    assert [(entry.name, entry.problem[:15]) for entry in registration.listing(path)] == [
        ("", "The folder cann"),
        ("echo", ""),
        ("ECHO", "It is hidden by"),
        ("bad", "Service must be"),
        ("old", "WCF services do"),
    ]
    with pytest.raises(NotFound, match=r"no ecko.toml along .*Did you mean .*gone: The folder cannot be read"):
        registration.find("ecko", path)


def test_the_check_says_which_services_load(tmp_path, monkeypatch, capsys):
    (tmp_path / "code_of_mine.py").write_text("import os\nos.environ['NEEDED']\ndef f(): pass\nnumber = 1")
    for name, target in {"good": "f", "missing": "g", "plain": "number"}.items():
        (tmp_path / f"{name}.toml").write_text(f'Service = "code_of_mine:{target}"\nEnvironmentVariables.NEEDED = "1"')
    monkeypatch.setenv(registration.PATH_VARIABLE, str(tmp_path))
    assert loading.main([]) == 1
    good, missing, plain = capsys.readouterr().out.splitlines()
    assert good == "good: It loads."
    assert "has no attribute 'g'" in missing
    assert "cannot be called" in plain
    assert "code_of_mine" not in sys.modules
