"""All that the scheduler knows, and the changes and orders of the batch in hand."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from enum import Enum, auto

from msgspec import Struct, field
from msgspec.structs import replace

from packhorse.model.errors import NoSuchJob, NoSuchNode, suggestion
from packhorse.model.protocol.hooks import HEAD_HOST, ScriptResult
from packhorse.model.protocol.messages import Hardware, Order
from packhorse.model.reasons import PendingReason
from packhorse.model.records import Changes, ClusterRecord, HistoryRecord, TemplateRecord
from packhorse.model.spec.desktops import Desktop
from packhorse.model.spec.states import JOB_MOVES, JobState, Unit
from packhorse.model.templates.rules import Rules
from packhorse.model.timers import Timers
from packhorse.scheduler.events import FilterRequest
from packhorse.scheduler.queue import Queue
from packhorse.scheduler.requirements import QueueClass, Selector
from packhorse.scheduler.state import HookRun, Job, Lease, Meter, Node, NodePool, Reserved, Share, Task, Throttle


class Capacity(Struct, frozen=True):
    """Of the nodes that are present."""

    nodes: int
    cores: int
    smallest_node: int
    largest_node: int


class Alarm(Enum):
    HEARTBEAT_CHECK = auto()
    RUN_TIME = auto()
    HOLD = auto()
    RESTART = auto()
    EXCLUSION = auto()
    HOOK = auto()
    HEALTH_CHECK = auto()
    RESERVATION = auto()
    FILTER = auto()
    BALANCE = auto()
    STARTUP_GRACE = auto()
    NODE_POOLS = auto()


class Cluster(ClusterRecord, kw_only=True):
    epoch: str
    """Differs on every start of a scheduler, which keeps lease ids unique even after a restored backup."""
    now: float
    wall: float
    leases_opened: int = 0
    shutting_down: bool = False

    jobs: dict[int, Job] = {}
    nodes: dict[str, Node] = {}
    leases: dict[str, Lease] = {}
    head: Node = field(default_factory=lambda: Node(name=HEAD_HOST, hardware=Hardware((), 0), incarnation=""))
    """Where the head's own hooks run. It is none of `nodes`, and is not stored."""
    hooks: dict[str, HookRun] = {}
    reservations: dict[str, Reserved] = {}
    node_pools: dict[str, NodePool] = {}
    reviewed_at: float = 0
    """When the time that borrowed nodes have left was last worked out."""
    templates: dict[str, TemplateRecord] = {}
    rules: dict[str, Rules] = {}
    """These two are by name in lower case."""
    throttles: dict[int, Throttle] = {}
    attended: dict[int, None] = {}
    """The jobs that may have a client whose silence would end something."""
    jobs_by_owner: Counter[str] = field(default_factory=Counter)
    children: dict[int, set[int]] = {}
    open_nodes: OrderedDict[str, Node] = field(default_factory=OrderedDict)
    """Usable nodes with free cores."""
    open_gpu_nodes: OrderedDict[str, Node] = field(default_factory=OrderedDict)
    free_cores: int = 0
    free_gpus: int = 0
    openings: Counter[int] = field(default_factory=Counter)
    """How many usable nodes have each count of free cores."""
    running: dict[int, dict[int, Job]] = {}
    """The jobs that hold anything, by priority."""
    growing: dict[int, Job] = {}
    """Those of them that have work waiting."""
    idlers: dict[int, Job] = {}
    """Those that kept idle units when they were last served."""
    known_backfill: set[Hashable] = set()
    """What the idlers were asked to make way for in the last pass."""
    endings: list[tuple[float, int]] = []
    """Those that have a run-time limit, as `ends_at` and id, in order."""
    shares: dict[str, Share] = {}
    resource_pool_cores: Counter[str] = field(default_factory=Counter)
    charges: Counter[Meter] = field(default_factory=Counter)
    limited_classes: dict[QueueClass, PendingReason] = {}
    """The queue classes whose first job a limit kept waiting in the last pass."""
    desktops: dict[Desktop, frozenset[str]] = {}
    windows_nodes: set[str] = set()
    spans_both: dict[Selector, bool] = {}
    """A cache: whether the nodes that a selector admits run both systems."""
    passes: int = 0
    known_capacity: Capacity | None = None
    group_sizes: dict[str, int] | None = None
    node_sizes: dict[tuple[Selector, Unit], Counter[int]] = {}
    """These three are caches, dropped whenever a node comes or goes."""
    queue: Queue[QueueClass] = field(default_factory=Queue)
    timers: Timers[tuple[Alarm, int | str]] = field(default_factory=Timers)

    unsettled: dict[int, Job] = {}
    """Jobs whose state must be worked out again."""
    touched: dict[int, Job] = {}
    """Jobs that the next placement pass must visit."""
    dirty: bool = False
    """The queue deserves a placement pass."""
    ended: dict[int, Job] = {}
    """Jobs to drop from memory once this batch is handed over."""
    changes: Changes = field(default_factory=Changes)
    outbox: dict[str, list[Order]] = {}
    hang_ups: list[str] = []
    filter_requests: list[FilterRequest] = []

    @property
    def capacity(self) -> Capacity:
        if self.known_capacity is None:
            sizes = [len(node.hardware.cores) for node in self.nodes.values() if node.present]
            self.known_capacity = Capacity(len(sizes), sum(sizes), min(sizes, default=1), max(sizes, default=1))
        return self.known_capacity

    def open_for(self, unit: Unit) -> OrderedDict[str, Node]:
        return self.open_gpu_nodes if unit is Unit.GPU else self.open_nodes

    def job(self, job_id: int) -> Job:
        if job_id not in self.jobs:
            raise NoSuchJob(f"There is no job {job_id}.")
        return self.jobs[job_id]

    def node(self, name: str) -> Node:
        if name.lower() not in self.nodes:
            raise NoSuchNode(f"There is no node {name}.{suggestion(name, self.nodes)}")
        return self.nodes[name.lower()]

    def host(self, name: str) -> Node | None:
        return self.head if name == HEAD_HOST else self.nodes.get(name)

    def new_id(self) -> str:
        """A work id."""
        self.leases_opened += 1
        return f"{self.epoch}-{self.leases_opened}"

    def touch(self, job: Job) -> None:
        self.unsettled[job.id] = self.touched[job.id] = job
        self.dirty = True

    def save(self) -> None:
        self.changes.cluster = self

    def save_job(self, job: Job) -> None:
        self.changes.jobs[job.id] = job
        self.touch(job)

    def save_task(self, job: Job, task: Task) -> None:
        self.changes.tasks[job.id, task.id] = job.stale[task.id] = task
        self.touch(job)

    def move(self, job: Job, state: JobState) -> None:
        assert state in JOB_MOVES[job.state], f"job {job.id} cannot go from {job.state} to {state}"
        job.state = state
        self.save_job(job)

    def note(self, job: Job, text: str) -> None:
        self.changes.history.append(HistoryRecord(job.id, self.wall, text))

    def note_scripts(self, job_id: int, results: Iterable[ScriptResult], place: str) -> None:
        for result in results:
            text = replace(result, output="").describe(place)
            self.changes.history.append(HistoryRecord(job_id, self.wall, text, result.output))

    def send(self, node: str, order: Order) -> None:
        self.outbox.setdefault(node, []).append(order)
