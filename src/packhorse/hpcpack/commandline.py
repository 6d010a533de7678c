"""Makes a task's shell line from the words that follow the options."""

import re
import shlex

_OPERATOR = re.compile(r"\d?(?:>>?|<|[<>]&[\d-])|&>>?|&&?|\|[|&]?|;")


def shell_line(words: list[str], *, has_placeholders: bool) -> str:
    """One word is the whole line. Of several, each stays one word, except for bare operators such as `>`."""
    if len(words) == 1:
        return words[0]

    def quote(word: str) -> str:
        # Where every `*` becomes a number, it needs no quotes.
        filled = word.replace("*", "0") if has_placeholders else word
        return word if _OPERATOR.fullmatch(word) or shlex.quote(filled) == filled else shlex.quote(word)

    return " ".join(map(quote, words))
