"""The executor goes through its list of features in the same way, whatever they are."""

import asyncio

from msgspec.structs import replace

from packhorse.model.protocol.messages import Core, Hardware, Outcome
from packhorse.node.posix import executor, features, spool
from packhorse.system.output_store import OutputStore
from tests.store.test_released_formats import RELEASED


class Broken(features.Feature, frozen=True):
    @classmethod
    def prepare(cls, order, node):
        raise OSError("no room")

    @classmethod
    def release(cls, report, node):
        raise OSError("nothing to release")


def test_set_up_stops_at_the_first_error_and_every_feature_is_released(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "FEATURES", (features.Token, Broken, features.Tools))
    with (RELEASED / "spool-1").open("rb") as file:
        order = replace(spool.assignment(file.fileno()).order, token="secret", slurm={"SLURM_JOB_ID": "1"})
    hardware, output = Hardware((Core(0, 0, (0,)),), 1000), OutputStore(tmp_path / "output")

    async def start():
        node = executor.PosixExecutor(tmp_path, tmp_path / "run", hardware, {}, output, job_files=tmp_path / "jobs")
        try:
            node.adopt((reports := asyncio.Queue()).put_nowait)
            node.start(order)
            return await asyncio.wait_for(reports.get(), 30)
        finally:
            await node.close()

    (result,) = asyncio.run(start()).results
    assert (result.outcome, result.message) == (Outcome.LOST, "the node could not start it: no room.")
    assert not list((tmp_path / "jobs").iterdir())
