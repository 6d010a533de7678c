"""A plugin that adds `--renice=N`. Install it beside Packhorse, then `cluscfg setparams TaskPlugin=renice`."""

import os

options = {"renice": "Run the job's tasks with this niceness, from 0 to 19."}


def pre_launch(task):
    """Runs as the job's user, in the process that becomes the task. An exception keeps the task from starting."""
    if "renice" in task.options:
        os.setpriority(os.PRIO_PROCESS, 0, int(task.options["renice"]))
        task.env["NICENESS"] = task.options["renice"]
