import hashlib
import platform
import shutil
import subprocess
import sys
from contextlib import suppress

from packhorse.diagnostics.model import NodeFinding
from packhorse.diagnostics.probing import Probe, built_in, by_majority, concluded, text

_PACKAGE_LISTS = (
    ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${binary:Package} ${Version}\n"],
    ["rpm", "--query", "--all", "--queryformat=installed %{NAME}.%{ARCH} %{VERSION}-%{RELEASE}\n"],
)
_BYTES_FOR_PACKAGES = 500_000
"""In a run with so many nodes that each may deliver less, they compare a digest of their packages."""


@built_in(
    8,
    "System",
    "Same Software",
    text("files", "Programs or files whose contents must be the same too, with commas between."),
    judge=by_majority,
)
def software(probe: Probe) -> NodeFinding:
    """The nodes have the same system, kernel, Python, and dpkg, rpm and Python packages."""
    from importlib import metadata

    facts = {"System": platform.system(), "Kernel": platform.release(), "Processor": platform.machine()}
    with suppress(OSError):
        facts["System"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    facts["Python"] = sys.version.split()[0]
    packages = _system_packages() | {f"Python package {each.name}": each.version for each in metadata.distributions()}
    if probe.allowance >= _BYTES_FOR_PACKAGES:
        facts |= packages
    else:
        facts["The digest of all packages"] = hashlib.sha256(repr(sorted(packages.items())).encode()).hexdigest()[:12]
    for name in probe.names("files"):
        try:
            with open(shutil.which(name) or name, "rb") as file:
                facts[f"The digest of {name}"] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        except OSError:
            return concluded([f"It has no {name} that can be read."])
    return concluded([], facts=facts)


def _system_packages() -> dict[str, str]:
    versions: dict[str, list[str]] = {}
    for command in _PACKAGE_LISTS:
        if shutil.which(command[0]):
            for line in subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.splitlines():
                match line.split():
                    case ["installed", name, version]:
                        versions.setdefault(f"Package {name}", []).append(version)
    return {name: ", ".join(sorted(each)) for name, each in versions.items()}
