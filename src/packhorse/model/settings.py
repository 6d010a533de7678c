"""The cluster's parameters: the table behind `cluscfg listparams` and `setparams`."""

from typing import Annotated

from msgspec import Meta

from packhorse.model import grammar as g
from packhorse.model.properties import Table, prop
from packhorse.model.states import Affinity
from packhorse.model.values import Count, Name, Positive, Seconds, Text

_Interval = Annotated[float, Meta(ge=0.05, le=86_400)]
_Days = Annotated[float, Meta(ge=0, le=1_000_000)]


# fmt: off
class Settings(Table, frozen=True, kw_only=True):
    """The cluster's parameters."""

    affinity: Annotated[Affinity, prop(
        "AffinityType", g.choice(Affinity), "Whose tasks are pinned to their cores.")] = Affinity.NON_EXCLUSIVE_JOBS
    grow: Annotated[bool, prop(
        "AutomaticGrowthEnabled", g.BOOLEAN, "Running jobs take more resources while their tasks wait.")] = True
    shrink: Annotated[bool, prop(
        "AutomaticShrinkEnabled", g.BOOLEAN, "Running jobs give idle resources back, down to their minimum.")] = True
    skip_resource_validation: Annotated[bool, prop(
        "DisableResourceValidation", g.BOOLEAN, "A job too big for the cluster waits and does not fail.")] = False
    excluded_nodes_limit: Annotated[Count, prop(
        "ExcludedNodesLimit", g.INTEGER, "The most nodes that a job's ExcludedNodes may list.")] = 10
    heartbeat_interval: Annotated[_Interval, prop(
        "HeartbeatInterval", g.NUMBER, "Seconds between a node's heartbeats.")] = 30
    inactivity_count: Annotated[Positive, prop(
        "InactivityCount", g.INTEGER, "Missed heartbeats after which a node is unreachable.")] = 3
    remote_inactivity_count: Annotated[Positive, prop(
        "InactivityCountAzure", g.INTEGER, "The same for nodes that are marked remote.")] = 10
    job_retry_count: Annotated[Count, prop(
        "JobRetryCount", g.INTEGER, "How often a job may lose all of its nodes and be queued again.")] = 3
    task_retry_count: Annotated[Count, prop(
        "TaskRetryCount", g.INTEGER, "How often a task runs again after a fault of the cluster.")] = 3
    release_timeout: Annotated[Seconds, prop(
        "NodeReleaseTaskTimeout", g.NUMBER, "Seconds that a Node Release task may take. 0 switches them off.")] = 15
    grace_period: Annotated[Seconds, prop(
        "TaskCancelGracePeriod", g.NUMBER, "Seconds between the cancel signal and the kill.")] = 15
    output_limit: Annotated[Count, prop(
        "OutputSpoolLimit", g.INTEGER, "MB of each captured stream of each run that its node keeps.")] = 64
    output_total: Annotated[Count, prop(
        "OutputSpoolTotal", g.INTEGER, "MB of captured output that a node keeps in all; the oldest goes first.")] = 4096
    path_map: Annotated[dict[Name, Text], prop(
        "PathMap", g.PATH_MAP, "Where UNC and drive prefixes are mounted on the nodes.")] = {}
    history_days: Annotated[_Days, prop(
        "TtlCompletedJobs", g.NUMBER, "Days that an ended job is kept. A personal cluster starts with 365.")] = 5
    jobs_per_user: Annotated[Positive, prop(
        "MaxJobsPerUser", g.INTEGER, "The most jobs that one user may have that have not ended.")] = 100_000
    administrator_groups: Annotated[tuple[Name, ...], prop(
        "AdministratorGroups", g.NAMES, "System groups whose members are administrators, besides root.")] = ()
    operator_groups: Annotated[tuple[Name, ...], prop(
        "OperatorGroups", g.NAMES, "System groups whose members are operators.")] = ()
    user_groups: Annotated[tuple[Name, ...], prop(
        "UserGroups", g.NAMES, "System groups whose members are users. If empty, every account is.")] = ()
    inert: dict[Name, Text] = {}
    """The values that were given to INERT_PARAMETERS."""
# fmt: on


# HPC Pack's other parameters. Scripts that set them keep running, and are told that nothing changes.
INERT_PARAMETERS = (  # noqa: SIM905
    "ActivationFilterProgram ActivationFilterTimeout AllocationHistoryTtl AllowNewUserConnections AzureLogsToBlob "
    "AzureLogsToBlobInterval AzureLogsToBlobThrottling BackfillLoadPeriod BackfillLookAhead CollectCounters "
    "ConcurrencyTestRunNumber DataExtensibilityEnabled DataExtensibilityTtl DefaultHoldDuration "
    "DisableCredentialReuse EmailFromAddress EmailNotificationEnabled EmailSmtpServer EmailUseAsciiEncoding "
    "EmailUseSsl EnableGrowShrink EnablePools EventLogLevel ExcludeNodeGroups ExtraNodesGrowRatio "
    "GetAzureBatchTaskOutput GrowByMin GrowByPreemptionEnabled GrowInterval GrowThreshold GrowTimeout HpcSoftCard "
    "HpcSoftCardTemplate IdleNodePool JobCleanUpDayOfWeek JobCleanUpHour "
    "JobCostCacheRefreshInterval JobRuntime NettcpOver443 NodeCoolDownTime OperationArchive OperationRetention "
    "PerfCounterUpdateInterval PreemptionBalancedMode PreemptionType PriorityBias PriorityBiasLevel "
    "ReBalancingInterval RunCleanUpHour SchedulerWebServiceEnabled SchedulerWebServicePort SchedulingMode "
    "ShrinkIdleTimes ShrinkInterval SoaJobGrowThreshold SoaRequestsPerCore SoftCardExpirationWarning SpoolDir "
    "SubmissionFilterProgram SubmissionFilterTimeout TaskImmediatePreemptionEnabled TasksPerResourceUnit "
    "TtlCompletedRuns"
).split()
