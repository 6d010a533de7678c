"""`sprio`: shows what orders the waiting jobs. The factors do not add up: each breaks the ties of those before it."""

from collections.abc import Callable
from functools import cache

from packhorse.model.spec import grammar
from packhorse.slurm import columns, ids, jobs, tool
from packhorse.slurm.accounting.associations import Associations
from packhorse.slurm.columns import Field
from packhorse.slurm.jobs import Job
from packhorse.slurm.tables.accounting import SPRIO

COMMAND = SPRIO

_DEFAULT = "%.15i %9r %.10Y %.10S %.10F"
_NORMAL = "%.15i %9r %10y %10f"
_LONG = "%.15i %9r %.8u %.10Y %.10S %.10A %.10B %.10F %.10J %.10P %.10Q %.11N %.20T"
_UNUSED = {"A": "AGE", "B": "ASSOC", "J": "JOBSIZE", "P": "PARTITION", "Q": "QOS"}
_PENDING = frozenset({"PENDING"})


def _fields(fair_share: Callable[[str], float], cluster: Callable[[], str]) -> list[Field]:
    return [
        Field("i", "", "JOBID", lambda job: job.shown_id),
        Field("r", "", "PARTITION", lambda job: ",".join(job.partitions)),
        Field("u", "", "USER", lambda job: job.info.run_as),
        Field("c", "", "CLUSTER", lambda job: cluster()),
        Field("Y", "", "PRIORITY", lambda job: job.spec.priority),
        Field("y", "", "PRIORITY", lambda job: f"{job.spec.priority / 4000:.8f}"),
        Field("S", "", "SITE", lambda job: job.spec.priority),
        Field("N", "", "NICE", lambda job: job.spec.nice),
        Field("F", "", "FAIRSHARE", lambda job: round(1000 * fair_share(job.info.run_as))),
        Field("f", "", "FAIRSHARE", lambda job: f"{fair_share(job.info.run_as):.7f}"),
        *(Field(letter, "", "TRES", lambda job: "") for letter in "Tt"),
        *(Field(letter, "", title, lambda job: 0) for letter, title in _UNUSED.items()),
        *(Field(letter.lower(), "", title, lambda job: "0.0000000") for letter, title in _UNUSED.items()),
    ]


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    values = arguments.values
    tool.show_ignored("sprio", arguments)
    if arguments.operands and "jobs" not in values:
        raise COMMAND.misuse(f"Unrecognized option: {arguments.operands[0]}")
    client = tool.connect(arguments)
    names = ids.split(",".join([values.get("jobs", ""), *arguments.operands]))
    found = (
        [job for name in names for job in ids.find(client, name)] if names else jobs.fetch(client, arguments, _PENDING)
    )
    rows = jobs.matching((Job(info, client) for info in found), arguments, _PENDING)
    rows = [job for job in rows if not job.reason.startswith(("JobHeld", "Dependency", "BeginTime"))]
    if not rows and (names or "user" in values):
        print("Unable to find jobs matching user/id(s) specified")
        return 1
    known = Associations(client) if rows and grammar.BOOLEAN.parse(client.parameters()["FairShare"]) else None
    shares = {user: known.fair_share(user) for user in {job.info.run_as for job in rows}} if known else {}
    fields = _fields(lambda user: shares.get(user, 0), cache(lambda: tool.cluster_name(client)))
    layout = columns.parse(
        values.get("format", _NORMAL if "norm" in values else _LONG if "long" in values else _DEFAULT), fields
    )
    columns.sort(rows, values.get("sort", "i"), fields)
    for line in columns.render(layout, rows, header="noheader" not in values):
        print(line)
    return 0
