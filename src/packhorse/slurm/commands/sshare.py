"""`sshare`: shows the recent use by which fair share orders users. Every user has one share, whatever the project."""

from typing import NamedTuple

from packhorse.model.spec import grammar
from packhorse.slurm import tool
from packhorse.slurm.accounting import table
from packhorse.slurm.accounting.associations import Associations
from packhorse.slurm.accounting.table import Field
from packhorse.slurm.tables.accounting import SSHARE

COMMAND = SSHARE

_ROOT = "root"
_DEFAULT = "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare"
_LONG = "Account,User,RawShares,NormShares,RawUsage,NormUsage,EffectvUsage,FairShare,LevelFS,GrpTRESMins,TRESRunMins"


class _Line(NamedTuple):
    account: str
    user: str | None
    shares: float
    use: float
    part_of_use: float
    fair_share: float | None


def _level(line: _Line) -> str | None:
    if line.user is None:
        return None
    return f"{line.shares / line.part_of_use:f}" if line.part_of_use else "inf"


_FIELDS = (
    Field("Account", -20, lambda line: line.account),
    Field("User", 10, lambda line: line.user),
    Field("RawShares", 10, lambda line: line.user and 1),
    Field("NormShares", 11, lambda line: f"{line.shares:f}"),
    Field("RawUsage", 11, lambda line: round(line.use)),
    Field("NormUsage", 11, lambda line: line.user and f"{line.part_of_use:f}"),
    Field("EffectvUsage", 13, lambda line: f"{line.part_of_use:f}"),
    Field("FairShare", 10, lambda line: line.user and f"{line.fair_share:f}"),
    Field("LevelFS", 10, _level),
    *table.blank("Cluster:10 Partition:12 ID:6 GrpTRESMins:30 GrpTRESRaw:30 TRESRunMins:30"),
)


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    values = arguments.values
    tool.show_ignored("sshare", arguments)
    if arguments.operands:
        raise COMMAND.misuse(f"Unknown arguments: {' '.join(arguments.operands)}")
    if "helpformat" in values:
        table.print_names(_FIELDS)
        return 0
    columns = table.chosen(values.get("format") or (_LONG if "long" in values else _DEFAULT), _FIELDS)
    client = tool.connect(arguments)
    known = Associations(client)
    users = known.users if "all" in values else grammar.NAMES.parse(values.get("users", "")) or [client.identity().user]
    projects, total = set(grammar.NAMES.parse(values.get("accounts", "").lower())), sum(known.uses.values())
    lines = [] if "Users" in values or projects else [_Line(_ROOT, None, 0, total, 1, None)]
    for user in (user for user in users if user in known.users):
        use = known.uses.get(user, 0)
        figures = 1 / len(known.users), use, use / total if total else 0, known.fair_share(user)
        accounts = (
            each for each in dict.fromkeys([_ROOT, *known.projects_of(user)]) if not projects or each in projects
        )
        lines += (_Line(account if "Users" in values else f" {account}", user, *figures) for account in accounts)
    table.print_rows(columns, lines, arguments)
    return 0
