"""`seff`: shows how much of its cores and memory a job has used."""

from collections.abc import Iterator

from packhorse.slurm import ids, tool
from packhorse.slurm.accounting import entries
from packhorse.slurm.accounting.entries import JobEntry, Named, Names
from packhorse.slurm.accounting.fields import duration
from packhorse.slurm.columns import printable
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.accounting import SEFF

COMMAND = SEFF


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("seff", arguments)
    if len(arguments.operands) != 1:
        raise COMMAND.misuse("give the id of one job")
    client, name = tool.connect(arguments), Named.parse(arguments.operands[0])
    if not (found := entries.named(client, Names([name]))):
        raise Failure("Job not found.", 2, bare=True)
    # An array's id is also that of one of its elements.
    job = next((each for each in found if each.job.info.id == name.id), found[0])
    print("\n".join(map(printable, _lines(job, tool.cluster_name(client)))))
    return 0


def _lines(job: JobEntry, cluster: str) -> Iterator[str]:
    info = job.job.info
    yield f"Job ID: {info.id}"
    if info.element:
        yield f"Array Job ID: {ids.show(info)}"
    yield f"Cluster: {cluster}"
    yield f"User/Group: {info.run_as}/{job.group[0] if job.group else ''}"
    yield f"State: {job.state}" + (f" (exit code {job.status >> 8})" if job.end else "")
    if job.cores == 1:
        yield "Cores: 1"
    else:
        yield f"Nodes: {job.node_count}"
        yield f"Cores per node: {job.cores // job.node_count}"
    if job.start is None:
        yield f"Efficiency not available for jobs in the {job.state} state."
        return
    cpu, peak = job.used.cpu_seconds, job.account.peak_memory_kb
    yield f"CPU Utilized: {duration(round(cpu))}"
    yield f"CPU Efficiency: {_share(cpu, job.core_seconds)} of {duration(round(job.core_seconds))} core-walltime"
    yield f"Job Wall-clock time: {duration(entries.elapsed(job))}"
    yield f"Memory Utilized: {_size(peak)}"
    # The peak is that of one run, so it is set beside what one run may use.
    allowed = job.megabytes if info.counts.total <= 1 else job.spec.node_memory or job.spec.process_memory
    if allowed:
        yield f"Memory Efficiency: {_share(peak, allowed * 1024)} of {_size(allowed * 1024)}"
    else:
        yield "Memory Efficiency: not available, as the job asked for no memory"
    if not job.end:
        yield "WARNING: Only the steps that have ended are counted. sstat shows those that run."


def _share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.2%}"


def _size(kilobytes: int) -> str:
    power = next((power for power in (3, 2) if kilobytes >= 1024**power), 1)
    return f"{kilobytes / 1024**power:.2f} {'KMGT'[power]}B"
