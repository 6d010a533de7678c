"""`sacct`: shows what jobs and their steps have held and used."""

from packhorse.client.calls import Client
from packhorse.slurm import tool
from packhorse.slurm.accounting import as_json, entries, fields, table
from packhorse.slurm.accounting.entries import Names
from packhorse.slurm.accounting.selection import Selection
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.accounting import SACCT

COMMAND = SACCT

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_PRESETS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,"
    "MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,"
    "AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,"
    "MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,"
    "AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,"
    "TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,"
    "TRESUsageOutAve,TRESUsageOutTot",
}
_SUMS_OF_STEPS = ("TotalCPU", "UserCPU", "SystemCPU")


def main(words: list[str]) -> int:
    typed = COMMAND.typed(words)
    arguments = COMMAND.checked(typed.over(COMMAND.from_variables()))
    values = arguments.values
    tool.show_ignored("sacct", arguments)
    if arguments.operands:
        raise COMMAND.misuse(f"Unknown arguments: {' '.join(arguments.operands)}")
    client = tool.connect(arguments)
    known = fields.of_accounts(fields.Sizes(arguments), lambda: tool.cluster_name(client))
    if "helpformat" in values:
        table.print_names(known)
        return 0
    listed = [_PRESETS.get(option, value) for option, value in typed.values.items() if option in (*_PRESETS, "format")]
    columns = table.chosen(",".join(listed) or values.get("format") or _DEFAULT, known)
    selection = Selection(arguments)
    if wish := arguments.last_of("batch-script", "env-vars"):
        return _print_submitted(client, selection.names, wish)
    with_steps = "allocations" not in values or "json" in values or any(c.name in _SUMS_OF_STEPS for c in columns)
    jobs = selection.jobs(client, steps=with_steps)
    if "json" in values:
        as_json.print_jobs(((job, selection.lines(job)) for job in jobs), tool.cluster_name(client))
    else:
        table.print_rows(columns, (line for job in jobs for line in selection.lines(job)), arguments)
    return 0


def _print_submitted(client: Client, names: Names, wish: str) -> int:
    """Another user's script and variables are hidden, and show as NONE."""
    if not names.ids:
        raise Failure(f"--{wish} needs --jobs.")
    for entry in entries.named(client, names, steps=False):
        if wish == "batch-script":
            title, text = "Batch Script for", entry.job.task.script
        else:
            variables = client.job(entry.job.info.id).spec.env.items()
            title, text = "Environment used for", "\n".join(f"{k}={v}" for k, v in variables if v is not None)
        print(f"{title} {entry.id}", "-" * 80, text or "NONE", sep="\n")
    return 0
