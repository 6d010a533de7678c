"""The attributes that HPC Pack knows. Any other that we write is our own, and its reader skips it."""

JOB_ORDER = """
    Version Id State SubmitTime CreateTime StartTime Name IsExclusive RunUntilCanceled UnitType RuntimeSeconds Owner
    UserName Project JobType JobTemplate Priority RequestedNodes NodeGroups SoftwareLicense OrderBy RequeueCount
    AutoRequeueCount PendingReason AutoCalculateMax AutoCalculateMin MinMemory MaxMemory MinCoresPerNode MaxCoresPerNode
    FailOnTaskFailure Progress ProgressMessage MinCores MaxCores MinSockets MaxSockets MinNodes MaxNodes MinGpus MaxGpus
    NotifyOnStart NotifyOnCompletion EmailAddress HoldUntil NodeGroupOp SingleNode JobValidExitCodes ParentJobIds
    EstimatedProcessMemory TaskExecutionFailureRetryLimit ExcludedNodes Pool FailDependentTasks Preemptable
"""
TASK_ORDER = """
    Version ParentJobId UnitType NiceId CommandLine WorkDirectory StdInFilePath StdOutFilePath StdErrFilePath
    RuntimeSeconds IsExclusive IsRerunnable RequiredNodes DependsOn StartValue EndValue IncrementValue GroupId Name
    MinCores MaxCores MinSockets MaxSockets MinNodes MaxNodes MinGpus MaxGpus Type FailJobOnFailure
    FailJobOnFailureCount TaskValidExitCodes IsParametric
"""
HISTORY = """
    Version Id NiceId ParentJobId GroupId UnitType State Status PreviousState Owner UserName SubmittedBy CreateTime
    SubmitTime StartTime EndTime ChangeTime ErrorCode ErrorMessage ErrorParams RequestCancel RequeueCount
    AutoRequeueCount FailureReason PendingReason Progress ProgressMessage TargetResourceCount InstanceId InstanceValue
    ExitCode Output AllocatedNodes HasGrown HasShrunk IsBackfill ClientSource WaitTime NextTaskNiceID DefaultTaskGroupId
"""
"""Records of an earlier run rather than requests, so nobody needs telling that they are passed over."""
