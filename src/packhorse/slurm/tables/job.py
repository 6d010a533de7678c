"""The rows that describe a new job. Within a job, srun does not read their variables."""

from packhorse.slurm.rows import advisory, refused, works

_NO_TOPOLOGY = "Packhorse knows nothing of the network's shape."

OPTIONS = (
    works("-A,--account=NAME", "The job's project.", "*_ACCOUNT"),
    works("--comment=TEXT", "A note, which hooks can read too."),
    works("-C,--constraint=GROUPS", "Use only nodes in these node groups, joined by & and |.", "*_CONSTRAINT"),
    works("--exclusive[=user|mcs|topo]", "Take whole nodes, with all of their cores and GPUs.", "*_EXCLUSIVE"),
    works("-J,--job-name=NAME", "The job's name.", "sbatch:*_JOB_NAME srun:*_JOB_NAME"),
    works("-L,--licenses=NAME[:N],...", "Licences to hold while the job runs."),
    works(
        "--mail-type=TYPE,...",
        "When to send mail: BEGIN, END, FAIL, REQUEUE, INVALID_DEPEND, ALL for those five, TIME_LIMIT, "
        "TIME_LIMIT_90, TIME_LIMIT_80, TIME_LIMIT_50 or NONE. With ARRAY_TASKS an array's jobs mail one by one.",
    ),
    works("--mail-user=ADDRESS", "Where to send it."),
    works(
        "--mem=SIZE",
        "Memory on each node, in MB or with K, M, G or T. With 1G-8G it doubles after each kill.",
        "*_MEM_PER_NODE",
    ),
    works("--mem-per-cpu=SIZE", "Memory for each core.", "*_MEM_PER_CPU"),
    works("-p,--partition=GROUP,...", "Run in this node group, or the first of several that has room.", "*_PARTITION"),
    works("-q,--qos=NAME", "The job template, which sets defaults, limits and the pool.", "*_QOS"),
    works("--reservation=NAME", "Wait for this reservation, and use its nodes.", "*_RESERVATION"),
    works("-M,--clusters,--cluster=NAME,...", "Go on only if this cluster is named.", "SLURM_CLUSTERS *_CLUSTERS"),
    works("--gid=GROUP", "Run in this group, which must be one of the user's."),
    works("--uid=USER", "Run as this user, if you may."),
    works("--priority=N|TOP", "From 1 to 4000, as far as the template allows. Normal is 2000."),
    works("--test-only", "Check the job and say when it would start. No filter is asked.", only="sbatch srun"),
    works(
        "--get-user-env[=MODE]",
        "Add the account's own variables below those that are passed on. No login script is run.",
        "sbatch:*_GET_USER_ENV",
        only="sbatch salloc",
    ),
    works("--wait-all-nodes=0|1", "A job always waits for all of its nodes.", "*_WAIT_ALL_NODES", only="sbatch salloc"),
    works("--wckey=KEY", "A label, kept as the custom property `wckey`.", "*_WCKEY"),
    works("--extra=TEXT", "A label, kept as the custom property `extra`."),
    works("--mcs-label=LABEL", "A label, kept as the custom property `mcs-label`. It keeps no jobs apart."),
    advisory("--cluster-constraint=FEATURES", "The cluster is in no federation."),
    advisory("--contiguous", _NO_TOPOLOGY),
    advisory("--switches=N[@WAIT]", _NO_TOPOLOGY, "*_REQ_SWITCH *_WAIT4SWITCH"),
    advisory("--segment=SIZE", _NO_TOPOLOGY, "sbatch:*_SEGMENT_SIZE salloc:*_SEGMENT_SIZE srun:SRUN_SEGMENT_SIZE"),
    advisory("--consolidate-segments", _NO_TOPOLOGY),
    advisory("--spread-segments", _NO_TOPOLOGY),
    advisory("-S,--core-spec=N", "No cores are set aside for the system.", "*_CORE_SPEC"),
    advisory("--thread-spec=N", "No cores are set aside for the system.", "*_THREAD_SPEC"),
    advisory("--delay-boot=MINUTES", "Nodes are never restarted for a job.", "*_DELAY_BOOT"),
    advisory("--reboot", "Nodes are never restarted for a job."),
    advisory("--power=FLAGS", "Power is left to the node.", "*_POWER"),
    advisory("--prefer=GROUPS", "Only --constraint chooses nodes by group."),
    advisory("--stepmgr", "The head manages all steps."),
    advisory("--tmp=SIZE", "Nodes do not report their disks."),
    advisory("SLURM_CONF", "There is no slurm.conf."),
    refused("--bb=SPEC", "There are no burst buffers.", "*_BURST_BUFFER"),
    refused("--bbf=FILE", "There are no burst buffers."),
    refused("--resources=NAME:N,...", "Licences count what jobs share."),
)
