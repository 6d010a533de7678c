"""The rows of `squeue`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import works
from packhorse.slurm.tables import common

_OWN = (
    works("-A,--account,--accounts=NAME,...", "Only jobs of these projects.", "*_ACCOUNT"),
    works("-a,--all", "Jobs in all partitions, as without it.", "*_ALL"),
    works("-r,--array", "A line for each waiting element of an array.", "*_ARRAY"),
    works("-o,--format=FORMAT", "Columns by letter, as in '%.8i %j'.", "*_FORMAT"),
    works("-O,--Format=FIELD[:[.]WIDTH],...", "Columns by name.", "*_FORMAT2"),
    works("-j,--jobs[=ID,...]", "Only these jobs."),
    works("-l,--long", "More columns."),
    works("--me", "Only your own jobs."),
    works("-n,--name=NAME,...", "Only jobs with these names.", "*_NAMES"),
    works("-w,--nodelist,--node,--nodes=NODES", "Only jobs on these nodes."),
    works("-h,--noheader", "No header."),
    works("-p,--partition,--partitions=GROUP,...", "Only jobs that asked for these node groups.", "*_PARTITION"),
    works("-R,--reservation=NAME,...", "Only jobs of these reservations."),
    works("--sibling", "The same as without it, since the cluster is in no federation.", "*_SIBLING"),
    works("-S,--sort=LETTERS", "Sort by these columns. A minus reverses one.", "*_SORT"),
    works("-t,--states=STATE,...", "Only these states, or `all`. Ended jobs are listed for five minutes.", "*_STATES"),
    works("-u,--user,--users=USER,...", "Only jobs of these users.", "*_USERS"),
    works("--array-unique", "Waiting elements share a line only if they wait for the same reason, as without it."),
    works("--only-job-state", "The same as without it."),
    works("--expand-patterns", "Fill in the patterns of file names, as without it."),
    works("-i,--iterate=SECONDS", "Print it again and again, with this pause."),
    works("-L,--licenses=NAME,...", "Only jobs that ask for one of these licences.", "*_LICENSES"),
    works("--noconvert", "Print memory in MB."),
    works("--notme", "Only the jobs of others."),
    works("-P,--priority", "A line for each partition of a waiting job.", "*_PRIORITY"),
    works("-q,--qos=NAME,...", "Only jobs of these templates.", "*_QOS"),
    works("--running-over=TIME", "Only jobs that have been running for longer."),
    works("--running-under=TIME", "Only jobs that have been running for less."),
    works("--start", "The waiting jobs, with when and where each is expected to start."),
    works("-s,--steps[=ID.STEP,...]", "List the running steps instead, or only these."),
)

COMMAND = Command("squeue", "", "List the jobs that wait or run.", (*_OWN, *common.LISTING))
