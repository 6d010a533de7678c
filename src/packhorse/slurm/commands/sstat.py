"""`sstat`: shows what the running steps of jobs have used so far."""

from msgspec.structs import replace

from packhorse.client.calls import Client
from packhorse.model import hostlists, usage
from packhorse.model.api.accounts import BATCH
from packhorse.model.api.usage import LiveQuery, LiveUse
from packhorse.slurm import tool
from packhorse.slurm.accounting import entries, fields, table
from packhorse.slurm.accounting.entries import JobEntry, Named, Names, StepEntry
from packhorse.slurm.accounting.table import Field
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.accounting import SSTAT

COMMAND = SSTAT

_DEFAULT = (
    "JobID,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,"
    "MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,"
    "ReqCPUFreqGov,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead%12,MaxDiskWrite,"
    "MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite%12,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,"
    "TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutAve,"
    "TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutMin,TRESUsageOutMinNode,TRESUsageOutMinTask,"
    "TRESUsageOutTot"
)
_OWN_FIELDS = (
    Field("JobID", -12, lambda entry: entry.id),
    Field("Nodelist", 20, lambda entry: hostlists.fold(entry.nodes)),
    *table.blank("Pids:20"),
)


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    values = arguments.values
    tool.show_ignored("sstat", arguments)
    known = sorted([*_OWN_FIELDS, *fields.of_steps(fields.Sizes(arguments))], key=lambda field: field.name.lower())
    if "helpformat" in values:
        table.print_names(known)
        return 0
    columns = table.chosen(values.get("format") or _DEFAULT, known)
    if not (names := entries.parse_names(",".join([values.get("jobs", ""), *arguments.operands]))):
        raise Failure("You didn't give me any jobs to stat.")
    client, rows = tool.connect(arguments), list[StepEntry]()
    for name in names:
        found = [
            step
            for job in entries.named(client, Names([name]))
            for step in _chosen(client, job, name, "allsteps" in values)
        ]
        if not found:  # As in Slurm, this is no failure.
            problem = (
                f"StepId={name.id}.{name.step} not found running."
                if name.step
                else f"No steps running for job {name.id}"
            )
            tool.report("sstat", Failure(problem))
        rows += found
    table.print_rows(columns, rows, arguments)
    return 0


def _chosen(client: Client, job: JobEntry, name: Named, every: bool) -> list[StepEntry]:
    running = [each.step for each in job.steps if each.state == "RUNNING" and name.step in (None, each.step.id)]
    if not every and name.step is None:
        running = ([step for step in running if step.id != BATCH] or running)[:1]
    if not running:
        return []
    ranks: dict[str, list[LiveUse]] = {}
    for use in client.transport.call("GET", "/live-use", list[LiveUse], LiveQuery(job=job.job.info.id)):
        ranks.setdefault(use.step if use.step.isdecimal() else BATCH, []).append(use)
    measured = ((step, ranks[step.id]) for step in running if step.id in ranks)
    return [
        StepEntry(job, replace(step, ranks=len(uses), used=usage.together(*uses), largest=usage.largest(*uses)))
        for step, uses in measured
    ]
