"""SrunProlog and SrunEpilog, which srun itself runs round a step."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from packhorse.model import text
from packhorse.model.errors import PackhorseError
from packhorse.model.protocol.hooks import ScriptResult, last_lines
from packhorse.model.protocol.streams import CHUNK_BYTES
from packhorse.model.spec import grammar
from packhorse.slurm import requests
from packhorse.slurm.allocations import Invocation
from packhorse.slurm.commands.srun_console import write_all
from packhorse.system import script_patterns


class Hooks:
    def __init__(self, call: Invocation, job_id: int) -> None:
        self._call, self._job_id, self._settings = call, job_id, call.client.parameters()
        # Within a job, srun's own environment has the job's.
        self._as_submitter = {"SLURM_JOB_UID": str(os.getuid()), **requests.submitter_variables()}

    def run(self, kind: str, variables: Mapping[str, str]) -> bool:
        """`kind` is `prolog` or `epilog`. False if a script failed, which stops the other prologs but no epilog."""
        hook, results = f"Srun{kind.title()}", []
        seen = {**self._as_submitter, **os.environ, **variables, "SLURM_SCRIPT_CONTEXT": f"{kind}_srun"}
        if (own := self._call.arguments.values.get(kind)) is None:
            scripts = list(script_patterns.matches(grammar.SCRIPTS.parse(self._settings.get(hook, ""))))
        else:
            hook, scripts = f"--{kind}", [] if own.lower() in ("", "none") else [os.path.join(".", own)]
        for script in scripts:
            results.append(result := _run(hook, script, self._call.arguments.operands, seen))
            if result.failure:
                self._call.complain(f"{hook} {script} failed: {result.failure}")
                if kind == "prolog":
                    break
        if results:
            with suppress(PackhorseError):  # The history is not worth the step.
                self._call.client.note_scripts(self._job_id, results)
        return not any(result.failure for result in results)


def has_prolog(call: Invocation) -> bool:
    own = call.arguments.values.get("prolog")
    return bool(call.client.parameters().get("SrunProlog")) if own is None else own.lower() not in ("", "none")


def _run(hook: str, script: str, command: list[str], variables: Mapping[str, str]) -> ScriptResult:
    import subprocess  # Most steps have no hook, and every one pays for what srun imports.
    import tempfile

    began, said = time.monotonic(), b""
    # Files, because a daemon that the script starts would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            code = subprocess.call(
                [script, *command], env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            )
            failure = "" if not code else f"exit code {code}" if code > 0 else f"killed by signal {-code}"
        except OSError as error:
            failure = f"it cannot be run: {error.strerror}"
        seconds = time.monotonic() - began
        for descriptor, file in enumerate((output, errors), 1):
            for offset in range(0, os.fstat(file.fileno()).st_size, CHUNK_BYTES):
                data = os.pread(file.fileno(), CHUNK_BYTES, offset)
                said = (said + data)[-4096:]
                with suppress(OSError):
                    write_all(descriptor, data)
            said += b"\n"
    return ScriptResult(hook, text.escape(script)[-1024:], seconds, failure, last_lines(said))
