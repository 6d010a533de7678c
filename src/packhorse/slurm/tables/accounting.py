"""The rows of `sacct`, `sstat`, `seff`, `sshare`, `sprio` and `sacctmgr`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works
from packhorse.slurm.tables import common

_ONE_CLUSTER = "The same as without it, since the cluster is in no federation."
_VERBOSE = works("-v,--verbose", "Also print the options that apply.")
_TABLE = (
    works("-n,--noheader", "No header."),
    works("-p,--parsable", "Put a | after each value, and cut none."),
    works("-P,--parsable2", "Put a | between the values, and cut none."),
    _VERBOSE,
)
_FIELDS = (
    works("-e,--helpformat", "List the fields."),
    works("--noconvert", "Print sizes in bytes, and requests in megabytes."),
)
_NO_JSON = refused("--json[=PARSER]", "`packhorse quota list --json` and `packhorse report --json` print JSON.")
_NO_YAML = refused("--yaml[=PARSER]", "No YAML is printed.")

SACCT = Command(
    "sacct",
    "",
    "Show what jobs and their steps have held and used. By default they are your own, since midnight.",
    (
        *_TABLE,
        *_FIELDS,
        *common.CLUSTER,
        works("-A,--accounts,--account=NAME,...", "Only jobs of these projects."),
        works("-L,--allclusters", _ONE_CLUSTER),
        works("-X,--allocations", "Jobs without their steps."),
        works("-a,--allusers", "The jobs of every user."),
        works("--array", "A line for each waiting element of an array."),
        works("-B,--batch-script", "Print the script of each job of --jobs."),
        works("-b,--brief", "Only the id, the state and the exit code."),
        works("-C,--constraints=NAME,...", "Only jobs with these constraints."),
        works("--delimiter=TEXT", "In the place of the | of -p and -P."),
        works("-D,--duplicates", "A line for each time that a requeued job was in the queue."),
        works("-E,--endtime=TIME", "The end of the period."),
        works("--env-vars", "Print the variables of each job of --jobs."),
        works("--federation", _ONE_CLUSTER, "*_FEDERATION"),
        works("-o,--format,--fields=FIELD[%[-]WIDTH],...", "The columns.", "*_FORMAT"),
        works("-g,--gid,--group=GROUP,...", "Only jobs of these groups."),
        works("-j,--jobs=ID[.STEP],...", "Only these jobs or steps, whoever's they are and however old."),
        works("--json[=PARSER]", "Print JSON."),
        works("--local", _ONE_CLUSTER, "*_LOCAL"),
        works("-l,--long", "Many more columns."),
        works("--name=NAME,...", "Only jobs with these names."),
        works("-I,--ncpus=MIN[-MAX]", "Only jobs with so many cores."),
        works("-i,--nnodes=MIN[-MAX]", "Only jobs with so many nodes."),
        works("-N,--nodelist=NODES", "Only jobs that ran on any of these nodes."),
        works("-r,--partition=GROUP,...", "Only jobs that asked for these node groups."),
        works("-q,--qos=NAME,...", "Only jobs of these templates."),
        works("-R,--reason=REASON,...", "Only jobs that wait for these reasons."),
        works("-S,--starttime=TIME", "The start of the period."),
        works("-s,--state=STATE,...", "Only jobs that were in these states in the period, which is now by default."),
        works("-K,--timelimit-max=LIMIT", "Only jobs with a time limit from --timelimit-min to this."),
        works("-k,--timelimit-min=LIMIT", "Only jobs with this time limit, or with one up to --timelimit-max."),
        works("-T,--truncate", "Cut starts and ends to the period."),
        works("-u,--uid,--user=USER,...", "Only jobs of these users."),
        works("--units=K|M|G|T|P", "Print sizes in this unit."),
        works("--use-local-uid", "The same as without it."),
        works("-W,--wckeys=NAME,...", "Only jobs with these keys."),
        works("--whole-hetjob[=yes|no]", "The same as without it, since no job is heterogeneous."),
        works("SLURM_TIME_FORMAT", "How times are printed: standard, relative, or a format of strftime."),
        advisory("SLURM_BITSTR_LEN", "A list of indices is never cut short."),
        advisory("SLURM_JSON SLURM_YAML", "JSON is printed in one way."),
        refused("-x,--associations=ID,...", "Associations have no ids. Use --user and --accounts."),
        refused("-c,--completion", "There is no log of completions beside the accounts."),
        refused("-f,--file=FILE", "There is no log of completions beside the accounts."),
        refused("-F,--flags=FLAG,...", "Slurm's flags of a job are not kept."),
        _NO_YAML,
    ),
    lists=("accounts", "format", "jobs", "name", "partition", "qos", "state", "uid"),
)

SSTAT = Command(
    "sstat",
    "[ID[.STEP],...]",
    "Show what the running steps of jobs have used so far.",
    (
        *_TABLE,
        *_FIELDS,
        works("-a,--allsteps", "Every step, and the batch script. Without it, the first step."),
        works("-o,--format,--fields=FIELD[%[-]WIDTH],...", "The columns."),
        works("-j,--jobs=ID[.STEP],...", "The jobs or steps."),
        advisory("SLURM_CONF SLURM_DEBUG_FLAGS", "There is no slurm.conf."),
        refused("-i,--pidformat", "The head does not know the ids of processes."),
    ),
    lists=("format", "jobs"),
)

SEFF = Command("seff", "ID", "Show how much of its cores and memory a job has used.", (_VERBOSE, *common.CLUSTER))

SSHARE = Command(
    "sshare",
    "",
    "Show the recent use by which fair share orders users.",
    (
        *_TABLE,
        *common.CLUSTER,
        works("-A,--accounts=NAME,...", "Only these projects."),
        works("-a,--all", "Every user."),
        works("-o,--format=FIELD[%[-]WIDTH],...", "The columns."),
        works("-e,--helpformat", "List the fields."),
        works("-l,--long", "More columns."),
        works("-u,--users=USER,...", "These users."),
        works("-U,--Users", "Only the lines of users."),
        advisory("-m,--partition", "Use is not counted by partition."),
        _NO_JSON,
        _NO_YAML,
    ),
)

SPRIO = Command(
    "sprio",
    "",
    "Show what orders the waiting jobs: priority, then the nice value, then fair share.",
    (
        _VERBOSE,
        *common.CLUSTER,
        works("--federation", _ONE_CLUSTER, "*_FEDERATION"),
        works("-o,--format=FORMAT", "Columns by letter, as in '%.15i %.10Y'.", "*_FORMAT"),
        works("-j,--jobs[=ID,...]", "Only these jobs."),
        works("--local", _ONE_CLUSTER, "*_LOCAL"),
        works("-l,--long", "More columns."),
        works("-h,--noheader", "No header."),
        works("-n,--norm", "Print factors from 0 to 1."),
        works("-p,--partition=GROUP,...", "Only jobs that asked for these node groups."),
        works("--sibling", _ONE_CLUSTER, "*_SIBLING"),
        works("-S,--sort=LETTERS", "Sort by these columns. A minus reverses one."),
        works("-u,--user,--users=USER,...", "Only jobs of these users."),
        refused("-w,--weights", "The factors are not weighed and added. Each decides only where those before it tie."),
    ),
)

SACCTMGR = Command(
    "sacctmgr",
    "SUBCOMMAND ENTITY [CONDITION...]",
    "List users, projects and their quotas, and set the quotas.",
    (
        *_TABLE,
        works("-s,--associations", "List users and accounts with their associations."),
        works("-i,--immediate", "The same as without it, since nothing is asked before a change."),
        works("-Q,--quiet", "Print only errors."),
        works("-r,--readonly", "Refuse to change anything."),
        advisory("SLURM_CONF SLURM_DEBUG_FLAGS", "There is no slurm.conf."),
        _NO_JSON,
        _NO_YAML,
    ),
    subcommands=(
        works("list|show ENTITY [NAME...] [format=FIELD,...]", "Of user, account, association, qos, cluster or tres."),
        works(
            "modify user|account NAME set LIMIT=VALUE...", "GrpTRES, GrpTRESMins, GrpJobs or MaxJobs. -1 clears one."
        ),
        refused(
            "add|create|delete|remove ...",
            "Users need no making. A project is listed after `packhorse quota set project:NAME members=USER,...`.",
        ),
        refused("archive|clear|dump|load|reconfigure|shutdown", "There is no slurmdbd. See `packhorse backup`."),
    ),
)
