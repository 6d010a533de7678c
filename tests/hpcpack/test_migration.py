"""What `job check` makes of a command line."""

from xml.sax.saxutils import quoteattr

import pytest

from packhorse.hpcpack import migration
from packhorse.hpcpack.xml import jobxml


def findings(line, variables=""):
    task = f"<Task CommandLine={quoteattr(line)}><EnvironmentVariables>{variables}</EnvironmentVariables></Task>"
    return migration.findings(jobxml.read_job(f"<Job><Tasks>{task}</Tasks></Job>"))


@pytest.mark.parametrize(
    ("line", "heading", "words"),
    [
        ("solver.exe>out.txt", "Needs Windows", "solver.exe is"),
        ("<in.txt solver.exe", "Needs Windows", "solver.exe is"),
        ("(solver.exe)", "Needs Windows", "solver.exe is"),
        ("more.com", "Needs Windows", "more.com is"),
        ("@echo off", "Needs Windows", "@echo is"),
        ("type in.txt", "Needs Windows", "cat does"),
        (r"./solve data\in.txt", "Needs Editing", r"backslashes in data\in.txt"),
        (r"./solve >logs\*.txt", "Needs Editing", r"backslashes in logs\*.txt"),
        ("./solve 2>nul", "Needs Editing", "/dev/null"),
        ("./solve %TEMP%/a", "Needs Editing", "%TEMP%"),
    ],
)
def test_a_line_that_works_only_on_windows_is_not_called_ready(line, heading, words):
    found = findings(line)
    assert list(found) == [heading]
    assert words in found[heading][0]


@pytest.mark.parametrize(
    "line",
    [
        "mpiexec -host a.example.com ./solve > out.cmd",
        r"printf 'a\tb' 2>&1 >null.txt; echo $(date) a\ b %CCP_JOBID%",
        "type python",
    ],
)
def test_a_line_that_works_on_linux_is_ready(line):
    assert findings(line) == {"Runs As It Is": ["Task 1"]}


def test_a_windows_variable_that_the_file_sets_is_no_obstacle():
    variable = "<Variable><Name>Temp</Name><Value>/tmp</Value></Variable>"
    assert findings("ls %TEMP%", variable) == {"Runs As It Is": ["Task 1"]}
