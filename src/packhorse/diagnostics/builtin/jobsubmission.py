import os
import subprocess
import sys
import tempfile

from packhorse.diagnostics.model import NodeFinding
from packhorse.diagnostics.probing import Probe, built_in, concluded


@built_in(1, "Scheduler", "Job Submission", through_queue=True)
def jobsubmission(probe: Probe) -> NodeFinding:
    """A task starts on each node, writes at home and calls the head. Then one ordinary job goes through the queue."""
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
