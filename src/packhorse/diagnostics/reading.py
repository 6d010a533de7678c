"""What the end of a step means for its run, given how its tasks ended and the files that they left."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from packhorse.diagnostics import builtin, definitions, patterns, results, resultxml, steps
from packhorse.diagnostics.model import DiagnosticFindings, DiagnosticRun, Judging, NodeFinding, RunFile, Step, Verdict
from packhorse.diagnostics.probing import Evidence
from packhorse.diagnostics.progress import QUEUE_SECONDS, Plan, Progress
from packhorse.model.api import JobInfo, NodeInfo, TaskInfo
from packhorse.model.errors import InvalidRequest
from packhorse.model.reasons import EndCause
from packhorse.model.spec.states import JobState, TaskState

_SHOWN_CHARACTERS = 2000
_NODES_LINE = re.compile(r"^[ \t]*Nodes:(.*)$", re.IGNORECASE | re.MULTILINE)


class Remains(Struct):
    """What a step has left."""

    job: JobInfo
    tasks: list[TaskInfo]
    files: Mapping[str, RunFile]

    def output(self, task: TaskInfo) -> str:
        """A task that was killed has delivered nothing, but the head has the two ends of what it printed."""
        file = self.files.get(steps.output_of(task.spec))
        if file:
            return text_of(file.data)
        return text_of(task.result.output) if task.result else ""


class Reading(Struct):
    findings: DiagnosticFindings
    plan: Plan | None = None
    settled: bool = False


def file_named(files: Mapping[str, RunFile], name: str) -> RunFile | None:
    """In any letter case, as a script that was written for Windows may assume."""
    return next((file for each, file in files.items() if each.lower() == name.lower()), None)


def text_of(output: bytes) -> str:
    """PowerShell writes UTF-16, and no node's line endings or last newline should make it the odd one."""
    return "\n".join(output.decode(json.detect_encoding(output), "replace").replace("\0", "").splitlines()).strip()


def _aborted(so_far: DiagnosticFindings, verdict: Verdict, message: str) -> Reading:
    return Reading(replace(so_far, result=verdict, message=message), settled=True)


def read(
    run: DiagnosticRun,
    progress: Progress,
    step: Step,
    remains: Remains,
    so_far: DiagnosticFindings,
    nodes: Mapping[str, NodeInfo],
) -> Reading:
    job, built_in = remains.job, builtin.by_id().get(run.test_id)
    if job.state is JobState.CANCELED:
        return _aborted(so_far, Verdict.CANCELED, f"Its {step}, job {job.id}, was canceled. {job.error_message}")
    if any(task.result and task.result.end_cause is EndCause.SHUTDOWN for task in remains.tasks):
        return _aborted(so_far, Verdict.CANCELED, "The cluster was stopped.")
    if built_in and step is Step.POST:
        return Reading(_after_the_queue(remains, so_far))
    if job.start_time is None and job.state.ended:
        return _aborted(so_far, Verdict.FAILED_TO_RUN, f"Its {step}, job {job.id}, was refused. {job.error_message}")
    if step is Step.RUN:
        return Reading(_after_run(run, progress, remains, nodes))
    task = remains.tasks[0]
    if task.state is not TaskState.FINISHED:
        trouble = _trouble(task, remains.output(task))
        return _aborted(so_far, Verdict.FAILED_TO_RUN, f"Its {step} failed on {task.spec.name}. {trouble}")
    try:
        return _after_pre(progress, remains) if step is Step.PRE else Reading(_after_post(progress, remains, so_far))
    except InvalidRequest as error:
        return _aborted(so_far, Verdict.FAILED_TO_RUN, f"The result of its {step} cannot be used. {error}")


def _after_pre(progress: Progress, remains: Remains) -> Reading:
    plan = progress.plan
    if progress.test.steps[Step.PRE].result_xml:
        for result in _stated(remains, "PreStepResult.xml", required=True):
            if result.finding.result is Verdict.FAILURE:
                return _aborted(DiagnosticFindings(), Verdict.FAILURE, result.finding.message or "Its PreStep said so.")
            chosen = plan.nodes if result.nodes is None else list(result.nodes)
            plan = Plan(chosen, plan.env | result.env, plan.arguments + result.arguments, result.nodes or {})
    elif lines := _NODES_LINE.findall(remains.output(remains.tasks[0])):
        plan = Plan(lines[-1].lower().replace(",", " ").split())
    if strangers := sorted(set(plan.nodes) - set(progress.plan.nodes)):
        raise InvalidRequest(f"It chose {results.listing(strangers)}, which the run does not include.")
    if not plan.nodes:
        raise InvalidRequest("It chose no node.")
    return Reading(DiagnosticFindings(), replace(plan, nodes=sorted(set(plan.nodes))))


def _after_run(
    run: DiagnosticRun, progress: Progress, remains: Remains, nodes: Mapping[str, NodeInfo]
) -> DiagnosticFindings:
    test, built_in = progress.test, builtin.by_id().get(run.test_id)
    found = {name: NodeFinding(Verdict.NO_RESULT, "The PreStep gave it nothing to run.") for name in run.nodes}
    outputs: dict[str, str] = {}
    for task in remains.tasks:
        name = task.spec.required_nodes[0]
        output = remains.output(task)
        outputs[name] = f"{outputs[name]}\n{output}" if name in outputs else output
        finding = _probed(name, remains) if built_in else None
        finding = finding or _of_command(task, output, Step.RUN in test.steps and test.steps[Step.RUN].result_xml)
        earlier = found.get(name, finding)
        finding = finding if results.worst([finding.result, earlier.result]) is finding.result else earlier
        found[name] = finding if built_in else replace(finding, output=outputs[name][:_SHOWN_CHARACTERS])
    if built_in:
        return built_in.judge(Evidence(found, run.parameters, nodes))
    ended_badly = {task.spec.required_nodes[0] for task in remains.tasks if task.state is not TaskState.FINISHED}
    outputs = {name: output for name, output in outputs.items() if name not in ended_badly}
    if test.judging is Judging.CONSISTENCY:
        return results.consistency(found, {name: {"its output": output} for name, output in outputs.items()})
    if test.judging and (expected := definitions.parameter_named(test, test.expected)):
        pattern = run.parameters[expected.name]
        return results.comparison(found, outputs, pattern, patterns.matching(pattern, outputs.values()))
    return results.summed_up(found)


def _probed(node: str, remains: Remains) -> NodeFinding | None:
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(remains.files[steps.finding_name(node)].data, type=NodeFinding)
    return None


def _of_command(task: TaskInfo, output: str, is_xml: bool) -> NodeFinding:
    if task.state is TaskState.CANCELED:
        return NodeFinding(Verdict.WARNING, f"Its task {task.job_id}.{task.id} was canceled.")
    if not task.state.ended:
        return NodeFinding(Verdict.WARNING, f"Its task {task.job_id}.{task.id} did not start within {QUEUE_SECONDS} s.")
    if task.state is not TaskState.FINISHED:
        return NodeFinding(Verdict.FAILURE, _trouble(task, output))
    if not is_xml:
        return NodeFinding(Verdict.SUCCESS)
    try:
        # A batch file echoes its commands before the XML begins.
        stated = resultxml.read_results(re.sub(r"(?s)\A.*?(?=<(Step|Test)Result\b)", "", output, count=1).encode())
    except InvalidRequest as error:
        return NodeFinding(Verdict.FAILURE, f"It printed no StepResult that can be read. {error}")
    finding = stated[0].finding if stated else NodeFinding(Verdict.NO_RESULT)
    return replace(finding, result=results.worst([Verdict.COMPLETE, *(each.finding.result for each in stated)]))


def _after_post(progress: Progress, remains: Remains, so_far: DiagnosticFindings) -> DiagnosticFindings:
    nodes, summaries = dict(so_far.nodes), []
    for result in _stated(remains, "PostStepResult.xml", required=progress.test.steps[Step.POST].result_xml):
        if result.node not in nodes:
            summaries.append(result.finding)
        elif result.finding.result is not Verdict.NO_RESULT:
            nodes[result.node] = replace(result.finding, output=nodes[result.node].output)
        for name in result.failed_nodes:
            if name not in nodes:
                raise InvalidRequest(f"It says that {name} failed, which the run does not include.")
            if nodes[name].result is not Verdict.FAILURE:
                nodes[name] = results.marked(nodes[name], Verdict.FAILURE, "The PostStep lists it as failed.")
    remark = " ".join(each.message for each in summaries)
    findings = results.summed_up(nodes, results.worst(each.result for each in summaries), remark)
    findings.tables = [table for each in summaries for table in each.tables]
    findings.points = [point for each in summaries for point in each.points]
    return findings


def _after_the_queue(remains: Remains, so_far: DiagnosticFindings) -> DiagnosticFindings:
    job = remains.job
    if job.state is JobState.FINISHED:
        verdict, outcome = Verdict.SUCCESS, f"went through the queue and ran on {', '.join(job.used_nodes)}."
    elif job.state.ended:
        verdict, outcome = Verdict.FAILURE, f"failed. {job.error_message}"
    else:
        verdict, outcome = Verdict.WARNING, f"did not start within {QUEUE_SECONDS} s. {job.pending_reason}"
    return results.summed_up(so_far.nodes, verdict, f"Job {job.id} {outcome}")


def _stated(remains: Remains, name: str, *, required: bool) -> list[resultxml.StepResult]:
    file = file_named(remains.files, name)
    if file is None and required:
        raise InvalidRequest(f"It has ResultXml, and left no {name} in DIAG_DATA.")
    try:
        return resultxml.read_results(file.data) if file else []
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}") from None


def _trouble(task: TaskInfo, output: str) -> str:
    cause = task.result.error_message if task.result and task.result.error_message else task.error_message
    last = output.rpartition("\n")[2][:300]
    return cause if not last or last in cause else f"{cause} Its last line was: {last}"
