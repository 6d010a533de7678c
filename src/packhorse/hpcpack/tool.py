"""What `job`, `task` and `cluscfg` share: choosing a subcommand, help, and reaching the head."""

import sys
from collections.abc import Mapping, Sequence

from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.hpcpack.syntax import Arguments, Flag, Subcommand, parse
from packhorse.model import grammar
from packhorse.model.api import Receipt
from packhorse.model.errors import InvalidRequest, suggestion

COMMON_FLAGS = {
    "scheduler": Flag(grammar.Grammar("host[:port]", str), "The head to use, instead of CCP_SCHEDULER's or your own."),
}


def run(tool: str, subcommands: Mapping[str, Subcommand], words: Sequence[str]) -> None:
    if not words or words[0].lower().lstrip("/-") in ("?", "help", "h"):
        listing = "".join(f"\n  {name:<12}{subcommand.about}" for name, subcommand in subcommands.items())
        print(f"Usage: {tool} <subcommand> [options]\n{listing}\n\n`{tool} <subcommand> /?` lists its options.")
        return
    name = words[0].lower()
    if name not in subcommands:
        advice = suggestion(name, subcommands) or f" `{tool} /?` lists them."
        raise InvalidRequest(f"Unknown subcommand {words[0]!r}.{advice}")
    subcommand = subcommands[name]
    arguments = parse(words[1:], subcommand, {**subcommand.flags, **COMMON_FLAGS})
    if arguments.wants_help:
        print(_help(f"{tool} {name}", subcommand))
    else:
        subcommand.run(arguments)


def connect(arguments: Arguments) -> Client:
    return Client(endpoints.find(arguments.values.get("scheduler"), arguments.values.get("password")))


def show_notes(receipt: Receipt) -> Receipt:
    for note in receipt.notes:
        print(f"Note: {note}", file=sys.stderr, flush=True)
    return receipt


def usage(title: str, subcommand: Subcommand) -> str:
    parts = (title, subcommand.operand, "[options]", "COMMAND [ARGUMENT...]" * subcommand.takes_command)
    return " ".join(filter(None, parts))


def _help(title: str, subcommand: Subcommand) -> str:
    lines = [f"Usage: {usage(title, subcommand)}", "", subcommand.about, ""]
    for name, flag in {**subcommand.flags, **COMMON_FLAGS}.items():
        form = "[:true|false]" if flag.grammar is grammar.BOOLEAN else f":<{flag.grammar.form}>"
        lines += [f"  /{name}{form}", f"      {flag.help}"]
    return "\n".join(lines)
