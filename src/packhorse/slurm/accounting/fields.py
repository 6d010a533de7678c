"""The fields of `sacct` and `sstat`. What Packhorse does not measure is empty, as in a Slurm that does not."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache

from packhorse.model import hostlists
from packhorse.model.api.accounts import StepAccount
from packhorse.model.usage import ResourceUsage
from packhorse.slurm import units
from packhorse.slurm.accounting.entries import Entry, JobEntry, elapsed, user_id
from packhorse.slurm.accounting.table import Field, blank
from packhorse.slurm.options import Arguments, Failure

_UNITS = ("", "K", "M", "G", "T", "P")

_UNMEASURED = blank(
    "AveCPUFreq:10 AvePages:10 AveVMSize:10 ConsumedEnergy:14 ConsumedEnergyRaw:17 MaxPages:8 MaxPagesNode:12 "
    "MaxPagesTask:14 MaxVMSize:10 MaxVMSizeNode:14 MaxVMSizeTask:14 ReqCPUFreq:10 ReqCPUFreqGov:13 ReqCPUFreqMax:13 "
    "ReqCPUFreqMin:13 TRESUsageInMaxNode:18 TRESUsageInMaxTask:18 TRESUsageInMin:14 TRESUsageInMinNode:18 "
    "TRESUsageInMinTask:18 TRESUsageOutMaxNode:19 TRESUsageOutMaxTask:19 TRESUsageOutMin:15 TRESUsageOutMinNode:19 "
    "TRESUsageOutMinTask:19"
)
_NOT_KEPT = blank(
    "AdminComment:15 AssocID:7 BlockID:16 Container:19 DBIndex:-10 Flags:19 Layout:9 QOSRAW:6 ReservationId:8 "
    "SubmitLine:20 SystemComment:15 WCKeyID:10"
)


class Sizes:
    """Prints sizes as `--units` and `--noconvert` say."""

    def __init__(self, arguments: Arguments) -> None:
        self._converts, self._unit = "noconvert" not in arguments.values, arguments.values.get("units", "").upper()
        if self._unit not in _UNITS:
            raise Failure(f"Invalid unit type '{self._unit}'. Possible options are 'KMGTP'")

    def show(self, amount: float, unit: str) -> str:
        power = _UNITS.index(unit)
        if self._unit:
            amount, power = amount * 1024.0 ** (power - _UNITS.index(self._unit)), _UNITS.index(self._unit)
        while self._converts and not self._unit and amount >= 1024 and amount % 512 == 0 and power + 1 < len(_UNITS):
            amount, power = amount / 1024, power + 1
        if not amount:
            return "0"
        return f"{amount:.{0 if amount == int(amount) else 2}f}{_UNITS[power]}"

    def memory(self, kilobytes: float) -> str:
        return self.show(int(kilobytes) * 1024, "")

    def tres(self, cores: int, gpus: float, megabytes: int, nodes: int, *, billed: bool) -> str:
        memory = megabytes and self.show(megabytes, "M")
        parts = {"billing": billed and cores, "cpu": cores, "gres/gpu": gpus, "mem": memory, "node": nodes}
        return ",".join(f"{name}={amount}" for name, amount in parts.items() if amount)


def duration(seconds: float | None) -> str:
    return units.show_duration(seconds, padded=True)


def of_steps(sizes: Sizes) -> list[Field]:
    """The figures that only a step has."""

    def figure(name: str, width: int, get: Callable[[StepAccount, ResourceUsage, ResourceUsage], object]) -> Field:
        def value(entry: Entry) -> object:
            step = entry.step
            return get(step, step.used, step.largest) if step and step.used and step.largest else None

        return Field(name, width, value)

    def taken_in(used: ResourceUsage, ranks: int = 1) -> str:
        memory = sizes.memory(used.peak_memory_kb / ranks)
        text = f"cpu={duration(used.cpu_seconds / ranks)},fs/disk={used.read_bytes // ranks},mem={memory}"
        return (
            f"{text},gres/gpumem={sizes.memory(used.peak_gpu_memory_kb / ranks)}" if used.peak_gpu_memory_kb else text
        )

    extremes = {"MaxRSS": (10, 10), "MinCPU": (10, 10), "MaxDiskRead": (15, 15), "MaxDiskWrite": (16, 16)}
    return [
        Field("NTasks", 8, lambda entry: entry.step and entry.step.ranks),
        figure("MaxRSS", 10, lambda step, used, most: sizes.memory(most.peak_memory_kb)),
        figure("AveRSS", 10, lambda step, used, most: sizes.memory(used.peak_memory_kb / step.ranks)),
        figure("AveCPU", 10, lambda step, used, most: duration(used.cpu_seconds / step.ranks)),
        figure("MinCPU", 10, lambda step, used, most: duration(used.cpu_seconds) if step.ranks == 1 else None),
        figure("MaxDiskRead", 12, lambda step, used, most: _megabytes(most.read_bytes)),
        figure("MaxDiskWrite", 12, lambda step, used, most: _megabytes(most.written_bytes)),
        figure("AveDiskRead", 14, lambda step, used, most: _megabytes(used.read_bytes / step.ranks)),
        figure("AveDiskWrite", 14, lambda step, used, most: _megabytes(used.written_bytes / step.ranks)),
        figure("TRESUsageInAve", 14, lambda step, used, most: taken_in(used, step.ranks)),
        figure("TRESUsageInMax", 14, lambda step, used, most: taken_in(most)),
        figure("TRESUsageInTot", 14, lambda step, used, most: taken_in(used)),
        figure("TRESUsageOutAve", 15, lambda step, used, most: f"fs/disk={used.written_bytes // step.ranks}"),
        figure("TRESUsageOutMax", 15, lambda step, used, most: f"fs/disk={most.written_bytes}"),
        figure("TRESUsageOutTot", 15, lambda step, used, most: f"fs/disk={used.written_bytes}"),
        # Which rank had the most is not kept, so these are known only where there is no choice.
        *(figure(f"{name}Node", width, _only_node) for name, (width, _) in extremes.items()),
        *(figure(f"{name}Task", width, _only_rank) for name, (_, width) in extremes.items()),
        *_UNMEASURED,
    ]


def of_accounts(sizes: Sizes, cluster_name: Callable[[], str]) -> list[Field]:
    """All of `sacct`'s, by name."""
    cluster = cache(cluster_name)

    def of_job(name: str, width: int, get: Callable[[JobEntry], object]) -> Field:
        return Field(name, width, lambda entry: None if entry.step else get(entry))

    def held(entry: Entry) -> str | None:
        amounts = entry.cores, entry.gpus, entry.megabytes, entry.node_count
        return sizes.tres(*amounts, billed=not entry.step) if entry.start else None

    fields = [
        Field("JobID", -12, lambda entry: entry.id),
        Field("JobIDRaw", -12, lambda entry: entry.raw_id),
        Field("JobName", 10, lambda entry: entry.name),
        Field("Account", 10, lambda entry: entry.spec.project),
        Field("Cluster", 10, lambda entry: cluster()),
        Field("State", 10, lambda entry: entry.shown_state),
        Field("ExitCode", 8, lambda entry: _exit_code(entry.status)),
        Field("AllocCPUS", 10, lambda entry: entry.cores),
        Field("NCPUS", 10, lambda entry: entry.cores),
        Field("AllocNodes", 10, lambda entry: len(entry.nodes)),
        Field("NNodes", 8, lambda entry: entry.node_count),
        Field("NodeList", 15, lambda entry: hostlists.fold(entry.nodes) or "None assigned"),
        Field("AllocTRES", 10, held),
        Field("ReqCPUS", 8, lambda entry: entry.cores if entry.step else entry.asked[0]),
        Field("ReqNodes", 8, lambda entry: entry.node_count if entry.step else entry.asked[3]),
        Field("Submit", 19, lambda entry: _moment(entry.submit)),
        Field("Eligible", 19, lambda entry: _moment(entry.eligible)),
        Field("Start", 19, lambda entry: "None" if entry.end and not entry.start else _moment(entry.start)),
        Field("End", 19, lambda entry: _moment(entry.end)),
        Field("Elapsed", 10, lambda entry: duration(elapsed(entry))),
        Field("ElapsedRaw", 10, elapsed),
        Field("Suspended", 10, lambda entry: duration(entry.suspended)),
        Field("CPUTime", 10, lambda entry: duration(round(entry.core_seconds))),
        Field("CPUTimeRAW", 10, lambda entry: round(entry.core_seconds)),
        Field("TotalCPU", 10, lambda entry: _cpu_time(entry.used.cpu_seconds)),
        Field("UserCPU", 10, lambda entry: _cpu_time(entry.used.user_seconds)),
        Field("SystemCPU", 10, lambda entry: _cpu_time(entry.used.kernel_seconds)),
        of_job("User", 9, lambda job: job.job.info.run_as),
        of_job("UID", 6, lambda job: user_id(job.job.info.run_as)),
        of_job("Group", 9, lambda job: job.group and job.group[0]),
        of_job("GID", 6, lambda job: job.group and job.group[1]),
        of_job("Partition", 10, lambda job: ",".join(job.job.partitions)),
        of_job("QOS", 10, lambda job: job.spec.template),
        of_job("Priority", 10, lambda job: job.spec.priority),
        of_job("Reason", 22, lambda job: job.reason),
        of_job("Comment", 14, lambda job: job.spec.comment),
        of_job("Constraints", 19, lambda job: job.spec.constraint),
        of_job("Reservation", 20, lambda job: job.spec.reservation),
        of_job("WCKey", 10, lambda job: job.spec.custom_properties.get("wckey")),
        of_job("McsLabel", 12, lambda job: job.spec.custom_properties.get("mcs-label")),
        of_job("WorkDir", 20, lambda job: job.account.workdir),
        of_job("DerivedExitCode", 15, lambda job: _exit_code(job.account.step_status)),
        of_job("ReqMem", 10, lambda job: sizes.show(job.asked[2], "M")),
        of_job("ReqTRES", 10, lambda job: sizes.tres(*job.asked, billed=True)),
        of_job("Timelimit", 10, lambda job: duration(job.spec.runtime)),
        of_job("TimelimitRaw", 10, lambda job: int(-(-job.spec.runtime // 60)) if job.spec.runtime else "UNLIMITED"),
        of_job("Reserved", 10, lambda job: duration(_waited(job))),
        of_job("Planned", 10, lambda job: duration(_waited(job))),
        of_job("ResvCPU", 10, lambda job: duration(_waited(job) * job.cores)),
        of_job("ResvCPURAW", 10, lambda job: _waited(job) * job.cores),
        *of_steps(sizes),
        *_NOT_KEPT,
    ]
    return sorted(fields, key=lambda field: field.name.lower())


def _only_node(step: StepAccount, *_: ResourceUsage) -> str | None:
    return next(iter(step.nodes)) if len(step.nodes) == 1 else None


def _only_rank(step: StepAccount, *_: ResourceUsage) -> int | None:
    return 0 if step.ranks == 1 else None


def _megabytes(count: float) -> str:
    return f"{count / 2**20:.2f}M" if count else "0"


def _exit_code(status: int) -> str:
    return f"{status >> 8}:{status & 127}"


def _cpu_time(seconds: float) -> str:
    if not 0 < seconds < 3600:
        return duration(seconds)
    minutes, milliseconds = divmod(int(seconds * 1000), 60_000)
    return f"{minutes:02}:{milliseconds / 1000:06.3f}"


def _waited(job: JobEntry) -> int:
    until = job.start or job.end or datetime.now(UTC)
    return max(0, int(until.timestamp()) - int(job.eligible.timestamp())) if job.eligible else 0


def _moment(moment: datetime | None) -> str:
    return units.show_moment(moment, "Unknown")
