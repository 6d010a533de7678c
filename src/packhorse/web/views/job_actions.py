"""The buttons of a job's pages."""

from aiohttp import web

from packhorse.head.api import job_control_routes
from packhorse.head.api import job_routes as native
from packhorse.head.api.whole_specs import task_specs
from packhorse.hpcpack.xml import jobxml
from packhorse.model import api
from packhorse.model.api import Receipt
from packhorse.model.errors import WrongState
from packhorse.model.spec.states import TaskState
from packhorse.model.text import plural
from packhorse.system.turns import on_thread
from packhorse.web.forms import Form
from packhorse.web.views.jobs import job_of
from packhorse.web.visits import Outcome, Visit, action, attempt_all, download, page

_JOB = "/jobs/{job_id}"


@action(_JOB + "/{verb:cancel|finish}")
async def stop(visit: Visit, form: Form, job_id: int, verb: str) -> Outcome:
    route, how = native.cancel_job if verb == "cancel" else native.finish_job, form.text("how")
    wish = api.JobStop(force=how == "force", graceful=how == "graceful", message=form.text("message").strip())
    return reported(await visit.ask(route, job_id, wish), f"{verb.title()}ing job {job_id}.")


@action(_JOB + "/{verb:submit|requeue}")
async def queue(visit: Visit, form: Form, job_id: int, verb: str) -> Outcome:
    if verb == "submit":
        return reported(await visit.ask(native.submit_job, job_id), f"Job {job_id} has been submitted.")
    return reported(await visit.ask(native.requeue_job, job_id, api.JobRequeue()), f"Job {job_id} has been requeued.")


@action(_JOB + "/hold")
async def hold(visit: Visit, form: Form, job_id: int) -> Outcome:
    return reported(await visit.ask(job_control_routes.hold_job, job_id, api.JobHold()), f"Job {job_id} is held.")


@action(_JOB + "/release")
async def release(visit: Visit, form: Form, job_id: int) -> Outcome:
    receipt = await visit.ask(job_control_routes.lift_hold, job_id, api.ForElements())
    return reported(receipt, f"Job {job_id} has been released.")


@action(_JOB + "/clone")
async def clone(visit: Visit, form: Form, job_id: int) -> Outcome:
    copy = (await visit.once().ask(native.clone_job, job_id)).job_id
    return Outcome(f"Job {copy} is a copy of job {job_id}. It has not been submitted.", f"/jobs/{copy}/modify")


@action(_JOB + "/rerun")
async def rerun(visit: Visit, form: Form, job_id: int) -> Outcome:
    """Requeueing a job that runs would interrupt it, so there each failed run is requeued by itself."""
    job = await job_of(visit, job_id)
    if job.state.ended:
        return await queue(visit, form, job_id, "requeue")
    failed = await visit.ask(native.list_results, job_id, api.ResultFilter(state=[TaskState.FAILED]))
    if not failed:
        raise WrongState(f"Job {job_id} has no failed run.")
    refusals = await attempt_all(
        visit.ask(native.requeue_task, job_id, run.task_id, api.TaskAction(subtask=run.subtask_id)) for run in failed
    )
    sentences = [f"Queued {plural(len(failed) - len(refusals), 'run')} again.", *refusals[:1]]
    if len(failed) == api.PAGE_SIZE:
        sentences.append("Click again for the rest.")
    return Outcome(" ".join(sentences))


@action(_JOB + "/tasks/{task_id}/{verb:cancel|finish|requeue}")
async def act_on_task(visit: Visit, form: Form, job_id: int, task_id: int, verb: str) -> Outcome:
    route = {"cancel": native.cancel_task, "finish": native.finish_task, "requeue": native.requeue_task}[verb]
    number = visit.number("subtask") or None
    receipt = await visit.ask(route, job_id, task_id, api.TaskAction(subtask=number))
    return reported(receipt, f"Asked to {verb} task {job_id}.{task_id}{f'.{number}' if number else ''}.")


@page(_JOB + "/export")
async def export(visit: Visit, job_id: int) -> web.Response:
    job, specs = await job_of(visit, job_id), await task_specs(visit, job_id)
    return download(f"job {job_id}", await on_thread(jobxml.write_job, job, specs))


def reported(receipt: Receipt, message: str, go: str = "") -> Outcome:
    if receipt.rejection:
        return Outcome(errors={"": f"Job {receipt.job_id} failed validation. {receipt.rejection}"})
    return Outcome(" ".join([message, *receipt.notes]), go)
