import os
import shutil
import tempfile

from packhorse.diagnostics.model import NodeFinding
from packhorse.diagnostics.probing import Probe, built_in, concluded, number, text


@built_in(
    6,
    "System",
    "Disk Space",
    text("paths", "Folders, with commas between. By default the temporary one, the home folder and CCP_DATA."),
    number("minpercent", "The least that must be free, in percent.", 5, 0, 100),
    number("minmegabytes", "The same in MB.", 100),
)
def diskspace(probe: Probe) -> NodeFinding:
    """No file system is nearly out of space or inodes."""
    # Python passes over a temporary folder that is full, which is just the one to look at.
    temporary = tempfile.gettempdir() if os.name == "nt" else os.environ.get("TMPDIR", "/tmp")
    usual = [temporary, os.getcwd(), os.environ.get("CCP_DATA", temporary)]
    least_percent, least_megabytes = int(probe.values["minpercent"]), int(probe.values["minmegabytes"])
    problems, facts = [], {}
    for path in dict.fromkeys(probe.names("paths") or usual):
        try:
            usage = shutil.disk_usage(path)
        except OSError as error:
            problems.append(f"{path} cannot be measured: {error.strerror}.")
            continue
        megabytes, percent = usage.free // 2**20, 100 * usage.free / max(usage.used + usage.free, 1)
        facts[path] = f"{megabytes:,} MB free ({percent:.0f}%)"
        if percent < least_percent or megabytes < least_megabytes:
            problems.append(f"{path} has only {facts[path]}.")
        elif hasattr(os, "statvfs") and 100 * (inodes := os.statvfs(path)).f_favail < least_percent * inodes.f_files:
            problems.append(f"{path} has room for only {inodes.f_favail:,} more files.")
    return concluded(problems, facts=facts)
