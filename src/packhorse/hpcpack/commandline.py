"""Makes a task's shell line from the words that follow the options."""

import re
import shlex

from packhorse.model.spec.systems import System

_OPERATOR = re.compile(r"\d?(?:>>?|<|[<>]&[\d-])|&>>?|&&?|\|[|&]?|;")
_FOR_CMD = re.compile(r'[\s"&|<>^]|^$')


def shell_line(words: list[str], system: System, *, has_placeholders: bool) -> str:
    """One word is the whole line. Of several, each stays one word, except for bare operators such as `>`."""
    if len(words) == 1:
        return words[0]

    def quote(word: str) -> str:
        if system is System.WINDOWS:
            return _quote_for_cmd(word) if _FOR_CMD.search(word) and not _OPERATOR.fullmatch(word) else word
        # Where every `*` becomes a number, it needs no quotes.
        filled = word.replace("*", "0") if has_placeholders else word
        return word if _OPERATOR.fullmatch(word) or shlex.quote(filled) == filled else shlex.quote(word)

    return " ".join(map(quote, words))


def _quote_for_cmd(word: str) -> str:
    """A quote inside is doubled: programs read that as one, and cmd.exe still takes the rest for quoted."""
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
