import os
import subprocess
import sys
import tempfile

from packhorse.diagnostics.model import NodeFinding
from packhorse.diagnostics.probing import BuiltIn, Probe, concluded, described


def _probe(probe: Probe) -> NodeFinding:
    problems = []
    try:
        tempfile.TemporaryFile(dir=os.getcwd()).close()
    except OSError as error:
        problems.append(f"A task cannot write in {os.getcwd()}, where it starts: {error.strerror}.")
    command = [sys.executable, "-P", "-m", "packhorse", "job", "view", os.environ["CCP_JOBID"]]
    viewed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if viewed.returncode:
        problems.append(f"`job view` fails in a task. {viewed.stderr.strip()[-300:]}")
    return concluded(problems, facts={"Account": os.environ["DIAG_RUN_USERNAME"], "Home folder": os.getcwd()})


BUILT_IN = BuiltIn(
    test=described(
        1,
        "jobsubmission",
        "Scheduler",
        "Job Submission",
        "A task starts on each node, writes at home and calls the head. Then one ordinary job goes through the queue.",
    ),
    probe=_probe,
    through_queue=True,
)
