"""Carries each run along inside the head. It does what `progress` decides, through the routes that a client would call.

Whatever it asks of the scheduler has a request key or is harmless to repeat, and it holds nothing that is not in a
collection. So after a crash at any point it makes the same move again, and no job or task is doubled.
"""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace
from sqlalchemy.exc import DBAPIError

from packhorse.diagnostics import builtin, documents, reading, results, steps
from packhorse.diagnostics.model import DiagnosticFindings, DiagnosticJob, DiagnosticRun, Step, Verdict
from packhorse.diagnostics.progress import QUEUE_SECONDS, Action, Progress, next_move
from packhorse.diagnostics.routes import WAKER
from packhorse.head.api import job_routes, node_routes
from packhorse.head.api.routing import Call
from packhorse.head.api.whole_specs import all_tasks
from packhorse.head.auth.callers import Caller, Kind, RunGrant
from packhorse.head.context import HeadContext
from packhorse.model import api
from packhorse.model.api import JobInfo, NodeInfo
from packhorse.model.errors import NotFound, PackhorseError, Unavailable, WrongState
from packhorse.model.spec.states import NodeState, Role
from packhorse.model.text import only_printable

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
"""The end of a job is heard at once. This is for a request to cancel, and for a store that was in trouble."""
_PURGE_SECONDS = 3600
_LEAST_AGE = timedelta(minutes=1)
"""Whoever waits for a run must get to read its findings."""
_REDIAL_SECONDS = 30
_REQUESTS_AT_ONCE = 200


async def keep_driving(context: HeadContext) -> None:
    store, woken = context.head.store, context.wakers[WAKER]
    async with asyncio.TaskGroup() as group:
        # Before anything is awaited, so that the head never answers a task without knowing its run.
        for run, progress in (live := store.look_up(documents.live_runs)):
            group.create_task(_Driver(context, run, progress, resumed=not woken.is_set()).drive())
        while True:
            woken.clear()
            pause, driven = _PURGE_SECONDS, {run.id for run, _ in live}
            try:
                for run, progress in (live := await store.read(documents.live_runs)):
                    if run.id not in driven:
                        group.create_task(_Driver(context, run, progress, resumed=False).drive())
                await _purge(context)
            except (DBAPIError, Unavailable) as error:
                log.warning("cannot look for test runs: %s", error)
                pause = _LOOK_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), pause)


async def _purge(context: HeadContext) -> None:
    age = max(timedelta(days=min(context.head.settings.history_days, 36_500)), _LEAST_AGE)
    while await context.head.store.write(documents.purge_oldest, datetime.now(UTC) - age):
        pass


class _Driver:
    def __init__(self, context: HeadContext, run: DiagnosticRun, progress: Progress, *, resumed: bool) -> None:
        self.run, self._progress = run, progress
        self._context, self._store = context, context.head.store
        self._patient_until = time.monotonic() + _REDIAL_SECONDS if resumed else 0
        self._grant()

    async def drive(self) -> None:
        failure = ""
        while not self.run.end_time:
            try:
                if failure:
                    await self._fail(failure)
                    failure = ""
                await self._move()
            except (DBAPIError, Unavailable) as error:
                log.warning("test run %d must wait: %s", self.run.id, error)
                await asyncio.sleep(_LOOK_SECONDS)
            except Exception as error:  # No run may end the head, or stay open for ever.
                if not isinstance(error, PackhorseError):
                    log.exception("test run %d failed", self.run.id)
                if failure or self._progress.settled:
                    await asyncio.sleep(_LOOK_SECONDS)
                failure = str(error) if isinstance(error, PackhorseError) else f"The head failed: {error!r}"
        self._context.callers.runs.pop(self.run.id, None)

    async def _move(self) -> None:
        self.run = await self._store.read(documents.run, self.run.id)
        self._grant()
        jobs = {each.step: await self._job(each.step) for each in self.run.jobs}
        # After the jobs, so that it holds what the task of an ended one has delivered.
        progress = await self._store.read(documents.progress, self.run.id)
        if progress is None:
            return
        self._progress = progress
        states = {step: job.state if job else None for step, job in jobs.items()}
        match next_move(self.run, self._progress, states, time.time()):
            case Action.CREATE, _:
                await self._create()
            case Action.SUBMIT, Step() as step:
                await self._submit(step)
            case Action.WAIT, Step() as step:
                await self._job(step, wait=_LOOK_SECONDS)
            case Action.READ, Step() as step:
                await self._read(step, jobs[step])
            case Action.CANCEL, Step() as step:
                why = api.JobStop(message=f"Test run {self.run.id} is over.")
                with suppress(WrongState):
                    await self._call().ask(job_routes.cancel_job, steps.job_id(self.run, step), why)
            case _:
                await self._close()

    async def _create(self) -> None:
        jobs = []
        try:
            for step in self._progress.steps:
                spec = steps.job_spec(self.run, step, queued=self._is_queued(step), memory_mb=self._memory_mb)
                request = api.NewJob(spec=spec, submit=False, run_as=self.run.run_as)
                receipt = await self._call(f"create/{step}").ask(job_routes.create_job, request)
                jobs.append(DiagnosticJob(step, receipt.job_id))
        except Unavailable:
            raise
        except PackhorseError as error:
            await self._fail(f"Its jobs cannot be created. {error}", jobs=jobs)
        else:
            await self._save(jobs=jobs)

    async def _submit(self, step: Step) -> None:
        run, progress, job_id = self.run, self._progress, steps.job_id(self.run, step)
        nodes, so_far = await self._nodes(), await self._store.read(documents.findings, run.id)
        if time.monotonic() < self._patient_until and any(_is_awaited(nodes.get(name)) for name in progress.plan.nodes):
            await asyncio.sleep(0.1)  # The head has just started, and a task for a node that is not connected fails.
            return
        password = self._context.callers.run_token(self._context.callers.runs[run.id])
        changes: dict[str, object] = {"env": steps.job_variables(run, progress, step, self._context.name, password)}
        added = await all_tasks(self._call(), job_id) if step is Step.RUN else []
        if self._is_queued(step) and step is Step.POST:
            online = [name for name in run.nodes if name in nodes and nodes[name].state is NodeState.ONLINE]
            changes["requested_nodes"] = usable = sorted(set(online).difference(so_far.failed_nodes))
            if not usable:
                remark = "No node that passed is online, so the queue was not tried."
                findings = results.summed_up(so_far.nodes, Verdict.WARNING, remark)
                await self._save(replace(progress, settled=True), findings)
                return
            tasks = [steps.queued_task(run)]
        elif step is Step.RUN:
            tasks = steps.own_tasks(run, progress, step, progress.plan.nodes)
        else:
            node = steps.step_node(progress, nodes, self._context.name, so_far.failed_nodes)
            tasks = steps.own_tasks(run, progress, step, [node])
        if not tasks and not added:
            raise WrongState(f"The test has no RunStep, and its PreStep added no task to job {job_id}.")

        requests = [
            (self._call(), job_routes.modify_task, job_id, task_id, api.TaskChange(spec=spec))
            for task_id, spec in steps.adoptions(run, progress, added)
        ]
        additions = [(self._call(f"add/{step}/{n}"), job_routes.add_task, job_id, task) for n, task in enumerate(tasks)]
        await _invoke_all([*requests, *additions])
        await self._call().ask(job_routes.modify_job, job_id, api.JobChange(spec=changes))
        count = (await self._call().ask(job_routes.get_job, job_id, api.JobQuery())).counts.total
        deadline = time.time() + QUEUE_SECONDS if self._is_queued(step) else None
        await self._save(replace(progress, allowance=steps.allowance(step, count), deadline=deadline), step=step)
        await self._call(f"submit/{step}").ask(job_routes.submit_job, job_id)

    async def _read(self, step: Step, job: JobInfo | None) -> None:
        if job is None:
            raise NotFound(f"The job of its {step} was purged before it could be read.")
        files = await self._store.read(documents.files_of, self.run.id, step)
        remains = reading.Remains(job, await all_tasks(self._call(), job.id), files)
        so_far, progress = await self._store.read(documents.findings, self.run.id), self._progress
        found = await asyncio.to_thread(reading.read, self.run, progress, step, remains, so_far, await self._nodes())
        progress = replace(
            progress, read=[*progress.read, step], plan=found.plan or progress.plan, settled=found.settled
        )
        await self._save(progress, found.findings, step=None)

    async def _fail(self, message: str, **changes: object) -> None:
        so_far = await self._store.read(documents.findings, self.run.id)
        findings = replace(so_far, result=Verdict.FAILED_TO_RUN, message=message)
        await self._save(replace(self._progress, settled=True), findings, **changes)

    async def _close(self) -> None:
        findings = await self._store.read(documents.findings, self.run.id)
        if self.run.canceled_by:
            findings = replace(findings, result=Verdict.CANCELED, message=f"Canceled by {self.run.canceled_by}.")
        if self.run.drain and findings.result is Verdict.FAILURE:
            await self._drain(findings)
        self._context.callers.runs.pop(self.run.id, None)  # Before anyone can see that the run has ended.
        outcome = {"result": findings.result, "message": findings.message, "failed_nodes": findings.failed_nodes}
        await self._save(None, findings, end_time=datetime.now(UTC), step=None, **outcome)

    async def _drain(self, findings: DiagnosticFindings) -> None:
        """A node that someone else has drained keeps their reason, and one that only a PreStep chose is left alone."""
        undrained = {name for name, node in (await self._nodes()).items() if not node.drained_by}
        chosen = undrained.intersection(findings.failed_nodes, self.run.nodes)
        # Stored first, so that after a crash the run still knows which of the drains are its own.
        await self._save(drained_nodes=sorted(chosen.union(self.run.drained_nodes)))
        for name in sorted(chosen):
            said = only_printable(findings.nodes[name].message[:300], " ")
            outage = api.NodeOutage(reason=f"Failed the test {self.run.alias[:64]} in run {self.run.id}. {said}")
            with suppress(NotFound):
                await self._call().ask(node_routes.take_offline, name, outage)

    async def _save(
        self, progress: Progress | None = None, findings: DiagnosticFindings | None = None, /, **changes: object
    ) -> None:
        self.run = await self._store.write(
            documents.amend, self.run.id, lambda run: replace(run, **changes), progress, findings
        )
        self._progress = progress or self._progress

    def _grant(self) -> None:
        run, jobs = self.run, {each.step: each.job_id for each in self.run.jobs}
        if Step.RUN in jobs:
            grant = RunGrant(run.id, self._progress.generation, run.run_as, frozenset(jobs.values()), jobs[Step.RUN])
            self._context.callers.runs[run.id] = grant

    def _is_queued(self, step: Step) -> bool:
        return self.run.test_id in builtin.by_id() and (step is Step.POST or bool(self._memory_mb))

    @property
    def _memory_mb(self) -> int:
        built_in = builtin.by_id().get(self.run.test_id)
        return built_in.memory_mb if built_in else 0

    def _call(self, key: str = "") -> Call:
        """As whoever asked for the run, who was an administrator then."""
        caller = Caller(Kind.USER, self.run.owner, Role.ADMINISTRATOR)
        return Call(self._context, caller, f"diagnostics/{self._progress.generation}/{key}" if key else None)

    async def _job(self, step: Step, wait: float = 0) -> JobInfo | None:
        with suppress(NotFound):
            query = api.JobQuery(wait=wait, explain=True)
            return await self._call().ask(job_routes.get_job, steps.job_id(self.run, step), query)
        return None

    async def _nodes(self) -> dict[str, NodeInfo]:
        return {node.name: node for node in await self._call().ask(node_routes.list_nodes)}


def _is_awaited(node: NodeInfo | None) -> bool:
    return node is not None and not node.connected and node.state is not NodeState.UNREACHABLE


async def _invoke_all(requests: list[tuple[Any, ...]]) -> None:
    """In order, and many to a commit."""
    for start in range(0, len(requests), _REQUESTS_AT_ONCE):
        await asyncio.gather(*(Call.ask(*request) for request in requests[start : start + _REQUESTS_AT_ONCE]))
