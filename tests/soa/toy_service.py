"""A service whose first argument names what to do. It leaves its marks in the client's folder."""

import multiprocessing
import os
import time
from pathlib import Path

import packhorse

NODE = os.environ["PACKHORSE_NODE"]

if NODE in os.environ.get("BROKEN_ON", ""):
    raise ImportError("no solver here")
while NODE in os.environ.get("HUNG_ON", ""):
    time.sleep(1)


class Private(Exception):
    """The client cannot import it."""


class Toy:
    def __init__(self):
        packhorse.on_exiting(Path(f"exited-{os.getpid()}").touch)

    def __call__(self, action, *arguments, **keywords):
        return getattr(self, action)(*arguments, **keywords) if isinstance(action, str) else action * 2

    def echo(self, value):
        return value

    def variable(self, name):
        return os.environ.get(name)

    def fail(self, private=False):
        raise Private("only here") if private else KeyError("missing")

    def die(self):
        os._exit(3)

    def fork(self):
        started = multiprocessing.Event()
        child = multiprocessing.get_context("fork").Process(target=lambda: started.set() or time.sleep(300))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        return child.exitcode

    def hold(self, name="go"):
        Path(f"held-{os.getpid()}").touch()
        while not os.path.exists(name):
            time.sleep(0.01)
        return NODE, os.getpid()
