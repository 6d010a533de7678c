"""What MPI's launchers call in the place of ssh: `python -m packhorse.cli.step NODE WORDS...`, from within a task."""

import os
import socket
import sys
from contextlib import suppress
from ipaddress import ip_address

from packhorse.client import discovery, endpoints
from packhorse.client.calls import Client
from packhorse.client.retry import patiently
from packhorse.model import api, text
from packhorse.model.errors import InvalidRequest, PackhorseError
from packhorse.node.environment import ATTEMPT_VARIABLE
from packhorse.system.entry import guarded
from packhorse.system.limits import soft_limits

_NO_EXIT_CODE = 255
"""As from ssh."""


def run(node: str, words: list[str], env: dict[str, str]) -> int:
    if ATTEMPT_VARIABLE not in os.environ or "CCP_JOBID" not in os.environ:
        raise InvalidRequest("Only a running task can start a step.")
    job_id = int(os.environ["CCP_JOBID"])
    # The ranks do not need the head, so its absence, however long, must not look like their end.
    client = Client(discovery.find(), retry_seconds=float("inf"))
    line = text.escape(" ".join(_with_own_address(words)))
    request = api.RemoteShell(
        attempt=os.environ[ATTEMPT_VARIABLE], node=node, command=line, env=env, limits=soft_limits()
    )
    # Once it has reached the head, the client repeats a request safely.
    patiently(lambda: client.job(job_id), _complain)
    step_id = client.start_remote_shell(job_id, request).step_id
    while not (step := patiently(lambda: client.step(job_id, step_id, wait=30), _complain)).ended:
        pass
    problems = [f"On {node}: {step.error_message}"] if step.error_message else []
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.buffer.writelines(client.step_output(job_id, step_id, stderr=stream is sys.stderr))
        except PackhorseError as error:
            problems.append(str(error))
        stream.flush()
    for problem in problems:
        _complain(problem)
    return step.exit_code or (_NO_EXIT_CODE if problems or step.exit_code is None else 0)


def _complain(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _with_own_address(words: list[str]) -> list[str]:
    """Without a netmask, MPICH has other nodes call this one by its host name, which they may fail to resolve."""
    own = f"{socket.gethostname()}:"
    for position, word in enumerate(words[1:], 1):
        if words[position - 1] == "--control-port" and word.startswith(own) and (address := _address_towards_head()):
            return [*words[:position], f"{address}:{word.removeprefix(own)}", *words[position + 1 :]]
    return words


def _address_towards_head() -> str:
    for head in endpoints.remote_addresses(os.environ.get("CCP_SCHEDULER", "")):
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(head)  # This only chooses a route, and sends nothing.
            address: str = probe.getsockname()[0]
            return "" if ip_address(address).is_loopback else address
    return ""


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit("Usage: python -m packhorse.cli.step NODE WORDS...")
    guarded(lambda: sys.exit(run(sys.argv[1], sys.argv[2:], {})))
