"""`packhorse --help`, and what a mistaken command line is told. None of it needs a cluster."""

import re

import click
import pytest
from click.testing import CliRunner

from packhorse.cli.commands import packhorse
from packhorse.cli.options import megabytes
from packhorse.model.errors import InvalidRequest


def output(*words, status=0, width=80):
    done = CliRunner().invoke(packhorse, words, terminal_width=width)
    assert done.exit_code == status, done.output
    return done.output


def test_help_lists_every_command_once_and_the_everyday_ones_first():
    listed = re.findall(r"(?m)^  ([a-z-]+) ", output("--help").partition("Run jobs and follow them:")[2])
    assert sorted(listed) == sorted(packhorse.commands)
    assert listed[:3] == ["run", "jobs", "show"]


def test_each_summary_is_one_line_of_an_ordinary_terminal():
    assert not re.search(r"(?m)^   ", output("--help").partition("Run jobs and follow them:")[2])


@pytest.mark.parametrize(
    "words", [[], *([name] for name, command in packhorse.commands.items() if isinstance(command, click.Group))]
)
def test_no_summary_is_cut_off(words):
    assert not re.search(r"(?m)\w,?\.\.\.$", output(*words, "--help", width=80 if words else 50))


def test_a_guessed_name_is_told_the_command_that_does_it():
    assert "No such command 'submit'. Use `packhorse run --detach`" in output("submit", "true", status=2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["why", "3.1.7"], "3.1.7 is a task of job 3."),
        (["cancel", "last"], "'last' is not a whole number."),
        (["run", "--cores", "0", "true"], "it must be at least 1."),
        (["up", "--cores", "5000"], "it must be at most 4,096."),
        (["run", "--memory", "2X", "true"], "'2X' is not a size."),
        (["run", "--memory", "0", "true"], "'0' is not a size."),
        (["run", "sh -V | wc"], "use: -- sh -c 'sh -V | wc'"),
    ],
)
def test_a_bad_argument_is_refused_in_plain_words(words, said):
    assert said in output(*words, status=2)


def test_memory_is_in_megabytes_unless_it_has_a_unit():
    assert [megabytes(size) for size in ("500", "500M", "2G", "2gb")] == [500, 500, 2048, 2048]


def test_login_without_a_token_says_where_to_get_one():
    with pytest.raises(InvalidRequest, match="packhorse token create"):
        CliRunner().invoke(packhorse.commands["login"], ["localhost:1"], catch_exceptions=False)
