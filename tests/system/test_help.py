"""`packhorse --help`, and what a mistaken command line is told. None of it needs a cluster."""

import re

import click
import pytest
from click.testing import CliRunner

from packhorse.cli.commands import packhorse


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
