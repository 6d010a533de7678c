"""The driver in a real head with its store, whose nodes only pretend to run their tasks."""

import asyncio
import itertools
import time
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import structs

from packhorse.diagnostics import documents, driver, model, routes
from packhorse.diagnostics.model import Step
from packhorse.head import server
from packhorse.head.api import job_routes
from packhorse.head.api.routing import Call
from packhorse.head.auth.callers import Caller, Kind
from packhorse.head.auth.tls import own_keys
from packhorse.model import api
from packhorse.model.errors import InvalidRequest, NotFound
from packhorse.model.protocol import messages
from packhorse.model.records import ClusterRecord
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.states import Role
from packhorse.scheduler import events

TRUE = model.StepDefinition(command="true")
TEST = model.DiagnosticTest(alias="t", name="T", company="Lab", steps=dict.fromkeys(Step, TRUE))


class Crash(BaseException):
    pass


class PretendNode:
    """Its tasks end at once, or with `hangs` when they are stopped."""

    def __init__(self, name, head, hangs):
        self.name, self._head, self._hangs = name, head, hangs
        hardware = messages.Hardware((messages.Core(0, 0, (0,)),), 1)
        hello = messages.Hello(messages.PROTOCOL_VERSION, name, 1, hardware, "records", messages.Heartbeat([], []))
        head.tell(events.NodeConnected(hello), self)

    def order(self, orders):
        for order in orders:
            if isinstance(order, messages.Start) and not self._hangs:
                self._report(order.work_id, messages.Outcome.EXITED)
            elif isinstance(order, messages.Desire) and order.state.stop and self._hangs:
                for work_id in order.work_ids:
                    self._report(work_id, messages.Outcome.STOPPED)

    def _report(self, work_id, outcome):
        result = messages.AttemptResult(1, outcome, 0, "", time.time(), 0.1)
        self._head.tell(events.NodeSpoke(self.name, messages.Report(work_id, [result])), self)


def in_a_head(folder, scenario, nodes=2, hanging=False):
    async def main():
        config = server.HeadConfig(
            name="head", folder=folder, network_file_system=False, socket_path="", listen=None, own_host=None,
            keys=own_keys(folder, ["localhost"]), defaults=ClusterRecord(settings=Settings(), env={}), sole_user="ann",
        )  # fmt: skip
        async with server.opened(config) as site, asyncio.TaskGroup() as group:
            workers = [group.create_task(site.head.run()), group.create_task(drive_through_crashes(site))]
            for number in range(nodes):
                PretendNode(f"n{number}", site.head, hanging)
            await scenario(Call(site, Caller(Kind.USER, "ann", Role.ADMINISTRATOR), None))
            for worker in workers:
                worker.cancel()

    asyncio.run(main())


async def drive_through_crashes(site):
    while True:
        try:
            await driver.keep_driving(site)
        except* Crash:
            site.callers.runs.clear()


async def add(call, test=TEST, replace=False):
    return (await call.ask(routes.add_diagnostic_tests, model.NewDiagnosticTests(tests=[test], replace=replace)))[0]


async def run_to_its_end(call):
    run = await call.ask(routes.start_diagnostic_run, model.NewDiagnosticRun(test_id=(await add(call)).id))
    return await call.ask(routes.get_diagnostic_run, run.id, api.Wait(wait=120))


def test_a_crash_before_each_record_of_progress_doubles_no_job_and_no_task(tmp_path, monkeypatch):
    amend, attempts = documents.amend, itertools.count()

    def crash_and_then_amend(*arguments):
        if next(attempts) % 2 == 0:
            raise Crash
        return amend(*arguments)

    async def scenario(call):
        run = await run_to_its_end(call)
        jobs = await call.ask(job_routes.list_jobs, api.JobFilter())
        assert [(job.id, job.counts.total, job.state) for job in reversed(jobs)] == [
            (each.job_id, count, "Finished") for each, count in zip(run.jobs, (1, 2, 1), strict=True)
        ]
        assert (run.result, next(attempts), call.context.callers.runs) == ("Success", 16, {})

    monkeypatch.setattr(documents, "amend", crash_and_then_amend)
    in_a_head(tmp_path, scenario)


def test_stopping_the_cluster_blames_no_node(tmp_path):
    async def scenario(call):
        test = await add(call, model.DiagnosticTest(alias="t", name="T", company="Lab", steps={Step.RUN: TRUE}))
        run = await call.ask(routes.start_diagnostic_run, model.NewDiagnosticRun(test_id=test.id, drain=True))
        while [job.counts.running for job in await call.ask(job_routes.list_jobs, api.JobFilter())] != [2]:
            await asyncio.sleep(0.01)
        call.context.head.tell(events.Shutdown())
        run = await call.ask(routes.get_diagnostic_run, run.id, api.Wait(wait=120))
        assert (run.result, run.message, run.drained_nodes) == ("Canceled", "The cluster was stopped.", [])

    in_a_head(tmp_path, scenario, hanging=True)


def test_an_old_run_is_purged_with_its_files_and_its_id_is_not_used_again(tmp_path):
    async def scenario(call):
        store, run = call.context.head.store, await run_to_its_end(call)
        await store.write(documents.add_files, run.id, Step.RUN, {"a": model.RunFile(b"1")})
        assert not await store.write(documents.purge_oldest, run.start_time)
        assert await store.write(documents.purge_oldest, datetime.now(UTC) + timedelta(days=1))
        assert not await store.read(documents.folder, run.id, Step.POST)
        with pytest.raises(NotFound):
            await call.ask(routes.get_diagnostic_findings, run.id)
        later = await run_to_its_end(call)
        assert [each.id for each in await store.read(documents.runs, None, 10)] == [later.id] == [run.id + 1]

    in_a_head(tmp_path, scenario)


def test_runs_are_kept_as_long_as_jobs_but_one_that_has_just_ended_can_be_read(tmp_path):
    def backdated(run):
        return structs.replace(run, end_time=run.end_time - timedelta(minutes=2))

    async def scenario(call):
        async def kept_with(days):
            await call.change(events.SetParameters({"TtlCompletedJobs": days}))
            await driver._purge(call.context)
            return [each.id for each in await store.read(documents.runs, None, 10)]

        store, old, new = call.context.head.store, await run_to_its_end(call), await run_to_its_end(call)
        await store.write(documents.amend, old.id, backdated)
        assert await kept_with("1") == [new.id, old.id]
        assert await kept_with("0") == [new.id]

    in_a_head(tmp_path, scenario)


def test_a_test_is_replaced_only_on_request_and_its_alias_is_its_companys_own(tmp_path):
    def variant(**changes):
        return model.DiagnosticTest(**{"alias": "T", "name": "T", "company": "Lab", "steps": TEST.steps} | changes)

    async def scenario(call):
        assert (await add(call)).id == (await add(call)).id == 101
        with pytest.raises(InvalidRequest, match="different test with the alias"):
            await add(call, variant(version="2"))
        with pytest.raises(InvalidRequest, match="already has a test named"):
            await add(call, variant(alias="other"))
        assert (await add(call, variant(version="2"), replace=True)).id == 101
        assert (await add(call, variant(company="Shop"))).id == 102

    in_a_head(tmp_path, scenario)
