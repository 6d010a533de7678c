"""The rows that say how many tasks, cores and GPUs a job or a step has, and how they are laid out."""

from packhorse.slurm.rows import advisory, refused, works

_NOT_NEAR = "What is near to what is not known."
_ANY_SOCKETS = "Nodes are chosen by their free cores, whatever their sockets."

OPTIONS = (
    works("-N,--nodes=N", "The number of nodes, or MIN-MAX.", "srun:SLURM_NNODES srun:SLURM_JOB_NUM_NODES"),
    works("-n,--ntasks=N", "The number of tasks.", "srun:SLURM_NPROCS srun:SLURM_NTASKS"),
    works("--ntasks-per-node,--tasks-per-node=N", "The most tasks on each node.", "srun:SLURM_NTASKS_PER_NODE"),
    works("-c,--cpus-per-task=N", "Cores for each task.", "srun:SRUN_CPUS_PER_TASK"),
    works(
        "--gres=NAME[:TYPE][:N],...",
        "GPUs, shards of one, or other resources on each node.",
        "*_GRES srun:SLURM_STEP_GRES",
    ),
    works("-G,--gpus=[TYPE:]N", "GPUs in all, the same number on each node or for each task.", "*_GPUS"),
    works("--gpus-per-node=[TYPE:]N", "GPUs on each node.", "*_GPUS_PER_NODE"),
    works("--gpus-per-task=[TYPE:]N", "GPUs for each task, which sees only its own.", "*_GPUS_PER_TASK"),
    works("--ntasks-per-gpu=N", "Tasks for each GPU, which see only that one.", "srun:SLURM_NTASKS_PER_GPU"),
    works("--cpus-per-gpu=N", "Cores for each GPU, instead of --cpus-per-task.", "*_CPUS_PER_GPU"),
    works("--mem-per-gpu=SIZE", "Memory for each GPU.", "*_MEM_PER_GPU"),
    works("--tres-per-task=cpu=N,gres/gpu=N", "The same as --cpus-per-task and --gpus-per-task.", "*_TRES_PER_TASK"),
    works("--gpu-bind=TYPE", "Each task's GPUs: none, per_task:N, single:N, map_gpu or mask_gpu.", "*_GPU_BIND"),
    works("--mincpus=N", "The fewest cores to hold on each node."),
    works("--ntasks-per-core=N", "The most tasks on each core. It is always one.", "srun:SLURM_NTASKS_PER_CORE"),
    works("--ntasks-per-socket=N", "The most tasks on each socket.", "srun:SLURM_NTASKS_PER_SOCKET"),
    works("-O,--overcommit", "Run more tasks than there are cores. A job holds one task's on a node.", "*_OVERCOMMIT"),
    works(
        "-m,--distribution=METHOD",
        "How ranks are dealt to nodes: block, cyclic, plane=SIZE or arbitrary, and then :block for sockets or ,Pack.",
        "sbatch:*_DISTRIBUTION srun:*_DISTRIBUTION",
    ),
    works("SLURM_DIST_PLANESIZE", "The size of a plane.", only="srun"),
    works("SLURM_HOSTFILE SLURM_ARBITRARY_NODELIST", "The node of each rank, in a file or in a list.", only="srun"),
    works("--hint=TYPE", "Bind tasks to one thread of each of their cores, unless multithread.", "SLURM_HINT *_HINT"),
    works(
        "--cpu-bind,--cpu_bind=[verbose,]TYPE",
        "Bind each task: none, threads, cores, sockets, map_cpu:LIST or mask_cpu:LIST.",
        "SLURM_CPU_BIND",
        only="srun",
    ),
    works("--multi-prog", "The command is a file that lists ranks and their programs.", "*_SRUN_MULTI", only="srun"),
    works("--exact", "Take only the cores that the tasks ask for. A step always does.", "SLURM_EXACT", only="srun"),
    works("--mpi=none|pmi2|pmix|list", "What MPI is offered. By default, all.", "SLURM_MPI_TYPE", only="srun"),
    works("--overlap", "Share cores with the job's other steps, and do not wait.", "SLURM_OVERLAP", only="srun"),
    refused("--gpus-per-socket=N", f"{_NOT_NEAR} Use --gpus-per-node.", "*_GPUS_PER_SOCKET"),
    advisory("--whole", "Tasks that are not bound may use all of the job's cores on their node.", only="srun"),
    advisory("--accel-bind=TYPE", _NOT_NEAR, only="srun"),
    advisory("--gres-flags=TYPE", _NOT_NEAR, "*_GRES_FLAGS"),
    advisory("--mem-bind=TYPE", _NOT_NEAR, "*_MEM_BIND"),
    advisory("--tres-bind=TYPE", "--gpu-bind chooses each task's GPUs.", "*_TRES_BIND"),
    advisory("--threads-per-core=N", "The node decides whether its threads count as cores.", "*_THREADS_PER_CORE"),
    advisory("--cores-per-socket=N", _ANY_SOCKETS),
    advisory("--sockets-per-node=N", _ANY_SOCKETS),
    advisory("-B,--extra-node-info=SOCKETS[:CORES[:THREADS]]", _ANY_SOCKETS),
    advisory("--spread-job", "--nodes chooses the number of nodes.", "*_SPREAD_JOB"),
    advisory("--use-min-nodes", "--nodes chooses the number of nodes.", "*_USE_MIN_NODES"),
    advisory("PMI_FANOUT PMI_FANOUT_OFF_HOST PMI_TIME SLURM_PMI_KVS_NO_DUP_KEYS", "They tune Slurm.", only="srun"),
)

TASK_VARIABLES = ("SLURM_NPROCS", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE")
GPU_VARIABLES = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE")
SET_BY_THE_JOB = (*TASK_VARIABLES, *GPU_VARIABLES, "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
"""Within a job these describe the job, so srun does not simply take them for its step."""
