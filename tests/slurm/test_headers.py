"""The options of batch scripts as people write them, a script on each line, against the real scheduler."""

import re
import shlex

import pytest

from packhorse.model import api
from packhorse.model.spec.states import JobState
from packhorse.model.templates.template import Template
from packhorse.scheduler import events
from packhorse.slurm.commands import sbatch
from tests.support import corpus
from tests.support.world import USER, World


def cluster_for(headers):
    """Large nodes that are in every partition, have every feature and type of GPU, and allow every QOS."""
    world = World(nodes=0)
    groups = re.findall(r"(?:-p |--partition=|--constraint=)(\S+)", headers) + re.findall(r"gpu:(\w+):", headers)
    for name in ("n1", "n2", "n3", "n4"):
        world.add_node(name, 64, sockets=2, memory_mb=512_000, gpus=8)
        world.advance(1)
        world.ask(events.ChangeNode(name, api.NodeChange(add_groups=groups)))
    for name in set(re.findall(r"--qos=(\S+)", headers)):
        world.ask(events.PutTemplate(Template(name=name)))
    return world


@pytest.mark.parametrize("published", [False, True])
def test_every_header_is_accepted_and_its_job_runs(published):
    headers = (corpus.folder("sbatch-headers.txt") if published else corpus.SAMPLES / "sbatch-headers.txt").read_text()
    world = cluster_for(headers)
    for header in headers.splitlines():
        script = "#!/bin/sh\n#SBATCH " + re.sub(" (?=-)", "\n#SBATCH ", header) + "\ntrue\n"
        arguments = sbatch.COMMAND.checked(sbatch.directives(script))
        assert arguments.values == sbatch.COMMAND.parse(shlex.split(header)).values
        receipt = world.ask(events.CreateJob(USER, sbatch.new_job(arguments, None, "true", script)))
        world.advance(2)
        assert (receipt.rejection, world.job(receipt.job_id).state) == ("", JobState.FINISHED), header
