"""`sbcast`: copies a file to each node of a job, as the input of a step that has one task on each."""

import os
import stat

from packhorse.slurm import tool
from packhorse.slurm.commands import srun
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.sbcast import COMMAND

# Nodes may share the folder. So each writes a file of its own and renames it, and an equal file is no obstacle.
_RECEIVER = """
path=$1 size=$2 mode=$3 changed=$4 force=$5
refuse() { echo "sbcast: error: $SLURMD_NODENAME: $path: $1" >&2; exit 1; }
[ ! -d "$path" ] || refuse "Is a directory"
part=$(mktemp "${path%/*}/.sbcast.XXXXXX") || exit
trap 'rm -f "$part"' EXIT
trap 'exit 1' TERM INT
cat > "$part" && chmod "$mode" "$part" || exit
[ "$(wc -c < "$part")" -eq "$size" ] || refuse "The copy is not of the file's size"
[ -z "$changed" ] || touch -d "@$changed" "$part" || exit
[ -n "$force" ] || [ ! -e "$path" ] || cmp -s "$part" "$path" || refuse "File exists"
mv -f "$part" "$path"
"""


def main(words: list[str]) -> int:
    arguments = COMMAND.read(words)
    tool.show_ignored("sbcast", arguments)
    values = arguments.values
    if len(arguments.operands) != 2:
        raise Failure(f"Need two file names, have {len(arguments.operands)} names")
    if not (job_id := values.get("jobid") or os.environ.get("SLURM_JOB_ID")):
        raise Failure("Need a job id to run this command. Run it within a job, or give --jobid.")
    source, destination = arguments.operands
    if destination.endswith("/"):
        destination += os.path.basename(source)
    try:
        if not stat.S_ISREG((found := os.stat(source)).st_mode):
            raise Failure(f"`{source}` is not a regular file")
        with open(source, "rb") as file:
            os.dup2(file.fileno(), 0)
    except OSError as error:
        raise Failure(f"Can't open `{source}`: {error.strerror}") from None
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SRUN_"))]:
        del os.environ[name]  # They would give the step the size and the options of the script's own.
    step = [f"--jobid={job_id}", "--overlap", "--mpi=none", "--job-name=sbcast"]
    step += [f"--scheduler={values['scheduler']}"] if "scheduler" in values else []
    changed, force = str(int(found.st_mtime)) if "preserve" in values else "", "1" if "force" in values else ""
    facts = [os.path.join(os.getcwd(), destination), str(found.st_size), f"{found.st_mode & 0o777:o}", changed, force]
    return srun.main([*step, "/bin/sh", "-c", _RECEIVER, "sbcast", *facts])
