"""The rows of `sbcast`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works

_ONE_WAY = "The file travels in one way, as a step's input does."

COMMAND = Command(
    "sbcast",
    "SOURCE DESTINATION",
    "Copy a file to each node of a job. A destination that ends in a slash is a folder.",
    (
        works("-f,--force", "Replace a file that is there and differs.", "*_FORCE"),
        works("-j,--jobid=ID", "Copy to the nodes of this job, instead of SLURM_JOB_ID's."),
        works("-p,--preserve", "Keep the time of the last change. The mode is always kept.", "*_PRESERVE"),
        works("-v,--verbose", "Also print the options that apply."),
        works("SLURM_CONF SLURM_DEBUG_FLAGS", "The same as without them, since there is no slurm.conf."),
        advisory("-C,--compress[=LIBRARY]", _ONE_WAY, "*_COMPRESS"),
        advisory("-F,--fanout,--treewidth=N", _ONE_WAY, "*_FANOUT"),
        advisory("-s,--size=SIZE", _ONE_WAY, "*_SIZE"),
        advisory("-t,--timeout=SECONDS", _ONE_WAY, "*_TIMEOUT"),
        advisory("--exclude=PATH,...", "It goes with --send-libs.", "*_EXCLUDE"),
        refused("--send-libs[=yes|no]", "Copy each library with a command of its own.", "*_SEND_LIBS"),
    ),
)
