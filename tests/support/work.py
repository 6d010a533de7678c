"""Shorthand for the jobs that tests of the policies submit to a World."""

from packhorse import Resources, Sweep, TaskSpec
from packhorse.model.spec.states import Preemption

IMMEDIATE = {"preemption": Preemption.IMMEDIATE, "grace_period": 1}


def sweep(world, seconds=10, count=10_000, *more, **job):
    return world.submit(TaskSpec(f"sleep {seconds}", sweep=Sweep(1, count)), *more, **job)


def wide(world, cores, seconds=10, **job):
    return world.submit(TaskSpec(f"sleep {seconds}", resources=Resources(cores, cores)), **job)
