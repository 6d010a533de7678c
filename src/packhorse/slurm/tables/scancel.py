"""The rows of `scancel`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import advisory, refused, works
from packhorse.slurm.tables import common

_OWN = (
    works("-A,--account=NAME", "Only jobs of this project.", "*_ACCOUNT"),
    works("--me", "Only your own jobs."),
    works("-n,--name,--jobname=NAME", "Only jobs with exactly this name.", "*_NAME"),
    works("-w,--nodelist=NODES", "Only jobs on these nodes."),
    works("-p,--partition=GROUP", "Only jobs that asked for this node group.", "*_PARTITION"),
    works("-Q,--quiet", "Do not report jobs that have ended or do not exist, as without it."),
    works("-R,--reservation=NAME", "Only jobs of this reservation."),
    works("-t,--state=STATE", "Only jobs in this state.", "*_STATE"),
    works("-u,--user=USER", "Only jobs of this user.", "*_USER"),
    works("-s,--signal=SIGNAL", "Send this to the job's steps instead. KILL cancels the job with no grace period."),
    works("-b,--batch", "Send the signal only to the batch script's shell.", "*_BATCH"),
    works("-f,--full", "Send the signal to the batch script, its children and its steps.", "*_FULL"),
    works("--ctld", "Send the request through the head, as without it.", "*_CTLD"),
    works("-H,--hurry", "The same as without it, since there are no burst buffers.", "*_HURRY"),
    works("-c,--cron", "The same as without it, since there are no scrontab jobs.", "*_CRON"),
    works("-i,--interactive", "Ask about each job first.", "*_INTERACTIVE"),
    works("-q,--qos=NAME", "Only jobs of this template.", "*_QOS"),
    works("--wckey=KEY", "Only jobs with this label.", "*_WCKEY"),
    advisory("-v,--verbose", "There is nothing more to print.", "*_VERBOSE"),
    advisory("--admin-comment=TEXT", "A job has only its owner's comment."),
    refused("--sibling=CLUSTER", "The cluster is in no federation."),
)

COMMAND = Command(
    "scancel",
    "[ID[_INDEX][.STEP]...]",
    "Cancel or signal the jobs that are named and pass every filter. An array's id names all of its elements.",
    (*_OWN, *common.CLUSTER),
)
