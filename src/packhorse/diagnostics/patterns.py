"""Matches a user's regular expression in another process, since a careless one would hold up the whole head."""

import json
import subprocess
import sys
from collections.abc import Collection

from packhorse.model.errors import InvalidRequest

_PROGRAM = """
import json, re, signal, sys
pattern, texts, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)
try:
    print(json.dumps([text for text in texts if re.fullmatch(pattern, text)]))
except re.error:
    print("[]")
"""


def matching(pattern: str, texts: Collection[str], cpu_seconds: float = 5) -> set[str]:
    """The texts that are the pattern itself, or match it as a whole."""
    others = list(set(texts) - {pattern})
    if not others:
        return set(texts)
    question = json.dumps([pattern, others, cpu_seconds]).encode()
    answer = subprocess.run([sys.executable, "-I", "-S", "-c", _PROGRAM], input=question, capture_output=True)
    if answer.returncode:
        raise InvalidRequest(f"Matching the outputs with {pattern[:100]!r} takes too long. Simplify the expression.")
    return {*json.loads(answer.stdout), *{pattern}.intersection(texts)}
