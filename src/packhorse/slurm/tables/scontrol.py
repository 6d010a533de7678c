"""The rows of `scontrol`. A word that is cut short means the first row that it begins."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works
from packhorse.slurm.tables import common

_NO_DAEMONS = "It is about Slurm's own daemons."

_OWN = (
    works("-a,--all", "Show all partitions, as without it.", "*_ALL"),
    works("-d,--details", "The same as without it."),
    works("-F,--future", "The same as without it, since no node is listed before it joins.", "*_FUTURE"),
    works("-o,--oneliner", "One line for each record."),
    works("-Q,--quiet", "Do not print what `create` and `update` did."),
    works("--sibling", "The same as without it, since the cluster is in no federation.", "*_SIBLING"),
    advisory("SLURM_CONF_OUT SLURM_TOPO_LEN", "They belong to subcommands that are refused."),
    refused("-u,--uid=USER", "Changes are made as the caller."),
)

SUBCOMMANDS = (
    works("show job|step|node|partition|reservation|license [NAME]", "Print all that is known of them."),
    works("show config", "Print the cluster's parameters."),
    works("show hostnames [NODES]", "Print a name on each line."),
    works("show hostlist|hostlistsorted NAME,...", "Fold names into ranges."),
    works("update NodeName=NODES State=STATE [Reason=TEXT]", "STATE is DRAIN, DOWN, RESUME, IDLE or UNDRAIN."),
    works(
        "update JobId=ID NAME=VALUE...",
        "Set Account, ArrayTaskThrottle, Comment, Deadline, Dependency, ExcNodeList, Extra, Features, JobName, "
        "Licenses, MailType, MailUser, MinMemoryCPU, MinMemoryNode, Nice, Partition, Priority, QOS, ReqNodeList, "
        "Requeue, ReservationName, StartTime, StdErr, StdIn, StdOut, TimeLimit, TimeMin, WCKey or WorkDir.",
    ),
    works("update ReservationName=NAME NAME=VALUE...", "Set what `create` does. Flags=-MAINT takes that flag away."),
    works(
        "create reservation NAME=VALUE...",
        "Give Nodes, StartTime and EndTime or Duration, and at will ReservationName, Users and Flags=MAINT.",
    ),
    works("delete ReservationName=NAME", "End a reservation."),
    works("requeue|requeuehold [Incomplete] ID,...", "Put jobs back in the queue. The second also holds them."),
    works("hold|uhold|release ID,...|JobName=NAME", "An owner can release an operator's uhold, but not a hold."),
    works("suspend|resume ID,...", "Freeze jobs and stop their clocks, or let them go on. They keep their cores."),
    works("top ID,...", "Put jobs before their owner's others of the same priority."),
    works("ping", "Say whether the head answers."),
    works("write batch_script ID [FILE|-]", "Save a job's script, by default as slurm-ID.sh."),
    works("wait_job ID", "Wait until a job has started."),
    works("completing", "List the jobs that are ending."),
    refused("notify", "Nothing is written to a job's output but by the job and its end."),
    refused("listpids|pidinfo", "`packhorse top` shows what a job's processes use."),
    refused("reboot|cancel_reboot|power", "Packhorse does not restart nodes."),
    refused("reconfigure", "`cluscfg setparams` applies at once."),
    refused("token", "`packhorse token create` makes one."),
    refused("abort|errnumstr|fsdampeningfactor|getaddrs|schedloglevel|setdebug|setdebugflags", _NO_DAEMONS),
    refused("shutdown|takeover", _NO_DAEMONS),
    refused("show aliases|assoc_mgr|daemons|slurmd", _NO_DAEMONS),
    refused("show bbstat|burstbuffer|dwstat|federation|frontend|topology", "Packhorse has no such thing."),
)

COMMAND = Command(
    "scontrol", "SUBCOMMAND", "Show and change nodes, jobs and reservations.", (*_OWN, *common.LISTING), SUBCOMMANDS
)
