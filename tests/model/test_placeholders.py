"""An input stays data in a shell script, checked against real bash."""

import subprocess

import pytest

from packhorse import InvalidRequest, TaskSpec
from packhorse.model.spec.checks import checked_task
from packhorse.model.spec.syntaxes import syntax_of
from tests.support.cluster import needs_program

VALUE = """a  b;echo $(x) `y` '"* \\"""


@pytest.mark.parametrize(
    "words",
    [
        ["-c", "printf %s {}"],
        ["-c", "printf %s '{}'"],
        ["-c", 'printf %s "{}"'],
        ["-c", 'printf %s "$(printf %s {})"'],
        ["-c", 'printf %s "`printf %s {}`"'],
        ["-c", "# don't\nprintf %s {}"],
        ["-c", ": \\' $((1 + (2))) a#b; (printf %s {})"],
        ["-c", "tr -d '\\n' <<< {}"],
        ["-c", "-e", "printf %s {}"],
        ["-O", "extglob", "-euo", "pipefail", "-c", "printf %s {}"],
        ["-c", 'printf %s "$1"', "name", "{}"],
    ],
)
def test_an_input_reaches_the_program_unchanged(words):
    command = syntax_of(checked_task(TaskSpec([needs_program("bash"), *words], inputs=[VALUE]))).command(
        1, {"input": VALUE}, {}
    )
    environment = {"PACKHORSE_INPUT": VALUE, "PATH": "/usr/bin:/bin"}
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == VALUE


@pytest.mark.parametrize("script", ["echo $(( {} + 1 ))", "cat <<END\n{}\nEND"])
def test_a_place_where_an_input_could_not_stay_data_is_refused(script):
    with pytest.raises(InvalidRequest, match=r"Use \$PACKHORSE_INPUT"):
        checked_task(TaskSpec(script, inputs=["1"]))
