"""A block of two nodes computes, and the provider follows a block that fails and one that it cancels."""

import json
import time
from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SimpleLauncher, SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number):
    """It returns only when the other call runs too, so each has a node."""
    import os
    import time

    open(f"began-{number}", "w").close()
    while not (os.path.exists("began-2") and os.path.exists("began-3")):
        time.sleep(0.1)
    return number * number, os.environ["SLURMD_NODENAME"]


def state_after(provider, job, *passing):
    while (state := provider.status([job])[0].state.name) in passing:
        time.sleep(0.3)
    return state


provider = SlurmProvider(nodes_per_block=2, launcher=SrunLauncher(), mem_per_node=2)
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, strategy_period=0.5)):
    squares = [future.result() for future in [square(2), square(3)]]

provider = SlurmProvider(launcher=SimpleLauncher(), exclusive=False)
provider.script_dir = "."
fails, sleeps = provider.submit("exit 3", 1, "fails"), provider.submit("sleep 600", 1, "sleeps")
states = [state_after(provider, fails, "PENDING", "RUNNING"), state_after(provider, sleeps, "PENDING")]
Path("report.json").write_text(json.dumps({"squares": squares, "states": states, "cancel": provider.cancel([sleeps])}))
