"""`sacctmgr`: lists users and projects, and sets their quotas."""

from packhorse.slurm import tool
from packhorse.slurm.accounting import limits, listings
from packhorse.slurm.options import Failure, unsupported
from packhorse.slurm.rows import Treatment
from packhorse.slurm.tables.accounting import SACCTMGR

COMMAND = SACCTMGR


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("sacctmgr", arguments)
    if len(arguments.operands) < 2 and not (arguments.operands and _refusal(arguments.operands[0])):
        raise COMMAND.misuse("give a subcommand and an entity, as in `list association`")
    verb, *rest = arguments.operands
    if verb.lower() in ("list", "show"):
        listings.show(tool.connect(arguments), arguments, rest[0], rest[1:])
    elif verb.lower() in ("modify", "update", "mod"):
        if "readonly" in arguments.values:
            raise Failure("Can't run this command in readonly mode.")
        limits.modify(tool.connect(arguments), arguments, rest[0], rest[1:])
    else:
        raise _refusal(verb) or COMMAND.misuse(f"invalid keyword: {verb}")
    return 0


def _refusal(verb: str) -> Failure | None:
    for row in COMMAND.subcommands:
        if row.treatment is Treatment.REFUSED and verb.lower() in row.spelling.split()[0].split("|"):
            return unsupported(f"`sacctmgr {verb}`", row.about)
    return None
