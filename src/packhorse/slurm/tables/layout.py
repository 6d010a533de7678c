"""The rows that say how many tasks, cores and GPUs a job or a step has, and how they are laid out."""

from packhorse.slurm.rows import advisory, refused, works

_NOT_BUILT = "It is not built yet."
_UNBOUND = "Tasks keep to the job's cores and GPUs, and are bound no further."
_ANY_SOCKETS = "Nodes are chosen by their free cores, whatever their sockets."

OPTIONS = (
    works("-N,--nodes=N", "The number of nodes, or MIN-MAX.", "srun:SLURM_NNODES srun:SLURM_JOB_NUM_NODES"),
    works("-n,--ntasks=N", "The number of tasks.", "srun:SLURM_NPROCS srun:SLURM_NTASKS"),
    works("--ntasks-per-node,--tasks-per-node=N", "The most tasks on each node.", "srun:SLURM_NTASKS_PER_NODE"),
    works("-c,--cpus-per-task=N", "Cores for each task.", "srun:SRUN_CPUS_PER_TASK"),
    works("--gres=gpu[:N]", "GPUs on each node.", "*_GRES srun:SLURM_STEP_GRES"),
    works("-G,--gpus=N", "GPUs in all, the same number on each node.", "*_GPUS"),
    works("--gpus-per-node=N", "GPUs on each node.", "*_GPUS_PER_NODE"),
    works("--cpu-bind,--cpu_bind=none|quiet", _UNBOUND, "SLURM_CPU_BIND", only="srun"),
    works("--exact", "Take only the cores that the tasks ask for. A step always does.", "SLURM_EXACT", only="srun"),
    works("--mpi=none|pmi2|pmix|list", "What MPI is offered. By default, all.", "SLURM_MPI_TYPE", only="srun"),
    works("--overlap", "Share cores with the job's other steps, and do not wait.", "SLURM_OVERLAP", only="srun"),
    refused("--cpus-per-gpu=N", _NOT_BUILT, "*_CPUS_PER_GPU"),
    refused("-m,--distribution=METHOD", _NOT_BUILT, "sbatch:*_DISTRIBUTION srun:*_DISTRIBUTION"),
    refused("--gpus-per-socket=N", _NOT_BUILT, "*_GPUS_PER_SOCKET"),
    refused("--gpus-per-task=N", _NOT_BUILT, "*_GPUS_PER_TASK"),
    refused("--mem-per-gpu=SIZE", _NOT_BUILT, "*_MEM_PER_GPU"),
    refused("--mincpus=N", _NOT_BUILT),
    refused("--multi-prog", _NOT_BUILT, "SLURM_SRUN_MULTI", only="srun"),
    refused("--ntasks-per-core=N", _NOT_BUILT, "srun:SLURM_NTASKS_PER_CORE"),
    refused("--ntasks-per-gpu=N", _NOT_BUILT, "srun:SLURM_NTASKS_PER_GPU"),
    refused("--ntasks-per-socket=N", _NOT_BUILT, "srun:SLURM_NTASKS_PER_SOCKET"),
    refused("-O,--overcommit", _NOT_BUILT, "*_OVERCOMMIT"),
    refused("--tres-per-task=NAME=N,...", _NOT_BUILT, "*_TRES_PER_TASK"),
    refused("--whole", _NOT_BUILT, only="srun"),
    advisory("--accel-bind=TYPE", _UNBOUND, only="srun"),
    advisory("--gpu-bind=TYPE", _UNBOUND, "*_GPU_BIND"),
    advisory("--gres-flags=TYPE", _UNBOUND, "*_GRES_FLAGS"),
    advisory("--hint=TYPE", _UNBOUND, "SLURM_HINT *_HINT"),
    advisory("--mem-bind=TYPE", _UNBOUND, "*_MEM_BIND"),
    advisory("--tres-bind=TYPE", _UNBOUND, "*_TRES_BIND"),
    advisory("--threads-per-core=N", "The node decides whether its threads count as cores.", "*_THREADS_PER_CORE"),
    advisory("--cores-per-socket=N", _ANY_SOCKETS),
    advisory("--sockets-per-node=N", _ANY_SOCKETS),
    advisory("-B,--extra-node-info=SOCKETS[:CORES[:THREADS]]", _ANY_SOCKETS),
    advisory("--spread-job", "--nodes chooses the number of nodes.", "*_SPREAD_JOB"),
    advisory("--use-min-nodes", "--nodes chooses the number of nodes.", "*_USE_MIN_NODES"),
    advisory("SLURM_DIST_PLANESIZE", _NOT_BUILT, only="srun"),
    advisory("PMI_FANOUT PMI_FANOUT_OFF_HOST PMI_TIME SLURM_PMI_KVS_NO_DUP_KEYS", "They tune Slurm.", only="srun"),
)

TASK_VARIABLES = ("SLURM_NPROCS", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE")
GPU_VARIABLES = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE")
SET_BY_THE_JOB = (*TASK_VARIABLES, *GPU_VARIABLES, "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
"""Within a job these describe the job, so srun does not simply take them for its step."""
