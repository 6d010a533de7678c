"""Named parameters, from what is typed or saved to each run's command."""

import itertools
import os
import subprocess

import pytest

from packhorse import InvalidRequest, TaskSpec
from packhorse.model.comparing import Condition, conditions
from packhorse.model.spec import grid, placeholders
from packhorse.model.spec.axes import axes_of, check_products, parse_axis
from packhorse.model.spec.checks import checked_task
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.tables import read_table
from packhorse.model.spec.values import Axis
from packhorse.node.refusals import LaunchError
from packhorse.node.windows.commands import Renderer
from packhorse.system.products import Product

CLEAN = Axis(("rate", "label"), ["1e-3", "a, b", "0.10", "007"])


def study(command, *sweeps, **fields):
    return checked_task(TaskSpec(command, grid=tuple(map(parse_axis, sweeps)), **fields))


def command_of(spec, number=1):
    return syntax_of(spec).command(number, grid.point_of(spec, number), {})


def test_axes_multiply_and_the_last_varies_fastest_whether_or_not_the_values_are_stored_apart():
    spec = checked_task(TaskSpec("true", grid=(parse_axis("a=x, y"), parse_axis("n=08-12:2"), CLEAN)))
    rows = itertools.product("xy", ["08", "10", "12"], [("1e-3", "a, b"), ("0.10", "007")])
    expected = [{"a": a, "n": n, "rate": rate, "label": label} for a, n, (rate, label) in rows]
    bare, values = grid.bare(spec), grid.values(spec)
    assert [grid.point_of(spec, number) for number in range(1, spec.sweep.count + 1)] == expected
    assert [grid.point(bare, number, values.__getitem__) for number in range(1, 13)] == expected
    assert (grid.values(bare), grid.whole(bare, values)) == ([], spec)


def test_braces_that_name_no_parameter_are_left_alone():
    words = ["{print}", "{print $1}", "${point}", "{other}", "{{other}}", "{a,b}", "{point:.2f}", "x{2}", "{i}"]
    spec = study(["awk", *words, "{{point}}", "{{pont}}", "{{}}", '{"a":{n}}', "{n:03}{point:03}"], "point=p", "n=7")
    assert command_of(spec) == ["awk", *words, "{point}", "{pont}", "{}", '{"a":7}', "007p"]


@pytest.mark.parametrize("word", ["{rte}", "{Rate}", "{raet}", "{rates}", "{rste:02}", "{}"])
def test_a_near_miss_is_refused(word):
    for fields in ({"command": ["echo", word]}, {"command": "true", "stdout": word}):
        with pytest.raises(InvalidRequest, match=r"names no parameter.*\{rate\}"):
            checked_task(TaskSpec(**fields, grid=(parse_axis("rate=1,2"),)))


def test_values_stay_data_in_a_shell(tmp_path):
    value = """a  b'"; $(touch made) `touch made` * {n} \\"""
    script = """printf '%s|' {größe-1} "<{größe-1}>" '{größe-1}' "$(printf %s {größe-1})" $(( {n} * 2 )) {n:03}"""
    spec = checked_task(TaskSpec(["sh", "-c", script], grid=axes_of({"größe-1": [value], "n": [21]})))
    variables = os.environ | placeholders.point_variables(spec, grid.point_of(spec, 1))
    printed = subprocess.check_output(command_of(spec), env=variables, cwd=tmp_path, text=True)
    assert (printed, os.listdir(tmp_path)) == (f"{value}|<{value}>|{value}|{value}|42|021|", [])
    with pytest.raises(InvalidRequest, match="PACKHORSE_PARAM_N"):
        study("echo $(( {n} ))", "n=1,2,x")


def test_values_stay_data_on_windows():
    def line(command, value):
        spec = checked_task(TaskSpec(command, grid=axes_of({"v": [value]})))
        return Renderer(r"C:\s", lambda _: True).task(spec, 1, {"v": value}, {}, r"C:\w").line

    assert line("echo {v}", "1e-3").endswith('"echo 1e-3"')
    assert line(["a.exe", "{v}"], "x & y").endswith(' "x & y"')
    for command in ("echo {v}", ["cmd", "/c", "echo", "{v}"]):
        with pytest.raises(LaunchError):
            line(command, "x & y")


@pytest.mark.parametrize(
    ("sweeps", "cause"),
    [
        (["a="], "no values"),
        (["a=1,,2"], "empty value"),
        (["a=0.1-0.5"], "whole numbers"),
        (["a=1..5"], "whole numbers"),
        (["a=1-3,7"], "cannot hold a range"),
        (["a=5-1"], "after its end"),
        (['a="x'], "cannot be read"),
        (["1a=1"], "cannot name"),
        (["a=1", "a=2"], "given twice"),
        (["a=1", "A=2"], "same variable"),
        (["a=1-1001", "b=1-1000"], "1,001,000 sub-tasks"),
    ],
)
def test_a_faulty_sweep_is_explained(sweeps, cause):
    with pytest.raises(InvalidRequest, match=cause):
        study("true", *sweeps)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "content",
    [
        'rate,label\n1e-3,"a, b"\n0.10,007',
        "rate;label\r\n1e-3;a, b\r\n;\r\n0.10;007\r\n\r\n",
        "rate\tlabel\r1e-3\ta, b\r0.10\t007\r",
        'sep=|\n"rate"|"label"\n1e-3|a, b\n0.10|007\n',
        'My study,\n,\n rate , label,\n1e-3, "a, b",\n0.10,007,\n',
        "Runs of May, second try\n\nrate;label\n1e-3;a, b\n0.10;007\n",
        ',rate,label\n0,1e-3,"a, b"\n1,0.10,007\n',
    ],
)
def test_a_table_is_read_as_people_save_it(content, encoding):
    for wanted in ((), {"rate"}):
        assert read_table(content.encode(encoding), "t.csv", wanted) == CLEAN


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "is empty"),
        (b"a,b\n", "no rows"),
        (b"1,2\n3,4\n", "Line 1 .* should name the columns"),
        (b"a,b\n1,2\n0,5,3\n", "Line 3 .* column 3, which has no name"),
        (b"a,b\n1,2\n3\n", "Line 3 .* has 1 cell"),
        (b"a,b\n1,2\na,b\n", "Line 3 .* repeats the header"),
        (b"a;b\n0,5;2\n", "Line 2 .* decimal comma"),
        (b'a,b\n1,2\n"3,4\n5,6\n', "Line 3 .* stray quote"),
        (b"a,b\n1,caf\xe9\n", "Line 2 .* not UTF-8"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_faulty_table_is_explained(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_table(data, "t.csv")


@pytest.mark.parametrize("content", [b"rate n\n0.1 2\n", b"rate|n\n0.1|2\n"])
def test_columns_that_are_separated_in_another_way_are_not_taken_for_one(content):
    with pytest.raises(InvalidRequest, match=r"Line 1 .* names one column"):
        read_table(content, "t.csv", {"rate"})


def test_one_column_may_stand_beside_row_numbers():
    assert read_table(b",model\n0,a\n1,b\n", "t.csv") == Axis(("model",), ["a", "b"])


def test_a_column_that_is_named_as_its_table_spells_it_is_a_near_miss():
    axis = read_table(b"Size (mm),n\n1,2\n", "t.csv")
    with pytest.raises(InvalidRequest, match=r"Did you mean \{Size_mm\}"):
        checked_task(TaskSpec(["echo", "{Size (mm)}"], grid=(axis,)))
    assert command_of(checked_task(TaskSpec(["awk", "{n ++}", "{Size_mm}"], grid=(axis,)))) == ["awk", "{n ++}", "1"]


def test_a_grid_loses_nothing_of_an_array_or_of_a_frames_named_index():
    import numpy
    import pandas

    (layers,) = axes_of({"layers": [numpy.arange(2000), (numpy.int64(64), 2), numpy.float32(0.1)]})
    assert layers.values == [str(list(range(2000))), "(64, 2)", "0.1"]
    frame = pandas.DataFrame({"case": ["u", "v"], "n": [1, 2]})
    assert axes_of(frame.set_index("case")) == axes_of(frame) == axes_of(frame.set_index("case", drop=False))


def test_runs_must_differ_in_the_path_that_they_are_skipped_by():
    check_products(study("true", "a=x,y", "b=1-9", "c=1", skip_existing="{a}/{b}"))
    for spec in (
        study("true", "a=x,y", "b=1-9", skip_existing="{a}"),
        checked_task(TaskSpec("true", inputs=["a/x", "b/x"], skip_existing="out/{/}")),
    ):
        with pytest.raises(InvalidRequest, match="Several runs"):
            check_products(spec)


def test_a_run_on_a_node_that_was_given_up_cannot_vouch_for_its_successor(tmp_path):
    product = Product(str(tmp_path), "{}.txt", "1.txt")
    product.begin("lost")
    (tmp_path / "1.txt").write_text("half")
    product.begin("second")
    product.end("lost", succeeded=True)
    assert not product.is_finished()
    product.end("second", succeeded=True)
    assert (product.is_finished(), os.listdir(tmp_path)) == (True, ["1.txt"])
    product.end("lost", succeeded=False)  # It may have spoilt the file since.
    assert not product.is_finished()


@pytest.mark.parametrize("patterns", [*itertools.permutations(["out/{a}/{n}", "out/x/{n}", "out/x/1", "{path}"], 2)])
def test_a_half_written_file_is_known_by_whichever_pattern_leads_to_it(tmp_path, patterns):
    first, second = (Product(str(tmp_path), pattern, "out/x/1") for pattern in patterns)
    first.begin("first")
    (tmp_path / "out/x").mkdir(parents=True, exist_ok=True)
    (tmp_path / "out/x/1").write_text("half")
    assert not second.is_finished()
    second.begin("second")
    second.end("second", succeeded=True)
    assert (first.is_finished(), second.is_finished(), list(tmp_path.rglob(".packhorse*"))) == (True, True, [])


@pytest.mark.parametrize(("pattern", "path"), [("{.}.out", "a.out"), ("{//}/{/.}/out", "a/out"), ("{.}/out", "a/out")])
def test_a_half_written_file_beside_its_input_is_known_from_any_working_folder(tmp_path, pattern, path):
    made = tmp_path / "data" / path
    made.parent.mkdir(parents=True)
    Product(str(tmp_path / "here"), pattern, str(made)).begin("first")
    assert not list((tmp_path / "data/a").glob(".packhorse*"))  # The run may empty that folder.
    made.write_text("half")
    assert not Product(str(tmp_path / "there"), pattern, str(made)).is_finished()


@pytest.mark.parametrize(
    ("condition", "met"),
    [
        ("x=0.001", ["1e-3", 0.001]),
        ("x=7,b", ["007", "b"]),
        ("x<7", ["1e-3", 0.001]),
        ("x>=b", ["b", True]),
        ("x=", [None]),
        ("x=5-9,b", ["007", "b"]),
        ("x=0-9:2", []),
        ("x='b'", ["b"]),
        ("x=true", [True]),
        (f"x={2**70}", [2**70]),
    ],
)
def test_conditions_compare_numbers_as_numbers(condition, met):
    cells = ["1e-3", 0.001, "007", "b", None, True, 2**70, 2**70 + 1]
    assert list(filter(Condition(condition).holds, cells)) == met


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("x=>0.1", "sign"),
        ("x<>1", "sign"),
        ("x<0,5", "plain number"),
        ("peak_memory_mb>1G", "plain number"),
        ("state=finished,cancelled", "no state 'Cancelled'.*Canceled"),
    ],
)
def test_a_condition_that_could_only_find_nothing_is_refused(condition, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Condition(condition)


def test_the_name_of_a_run_is_a_condition():
    point = {"rate": "1e-3", "label": "<it's a=b>"}
    found = conditions(grid.describe(point), point)
    assert [(each.column, each.holds(point[each.column]), each.holds("x")) for each in found] == [
        ("rate", True, False),
        ("label", True, False),
    ]
    (one,) = conditions("label=a b=c", point)
    assert one.holds("a b=c")
