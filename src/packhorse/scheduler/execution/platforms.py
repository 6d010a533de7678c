"""Mixed clusters. Where the nodes that a job names run both Linux and Windows, it keeps to one of the two."""

from itertools import chain

from msgspec.structs import replace

from packhorse.model.errors import InvalidRequest
from packhorse.model.protocol.messages import Start
from packhorse.model.spec.grammar import constraint_choices
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.systems import System, linux_path, system_of, windows_path
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.requirements import Selector
from packhorse.scheduler.state import Job, Node

_BOTH_GROUPS = frozenset(system.group.lower() for system in System)
_OF_ONE_SYSTEM = frozenset(
    (  # noqa: SIM905
        "PATH PATHEXT HOME USER LOGNAME SHELL COMSPEC PWD OLDPWD TEMP TMP TMPDIR OS SYSTEMROOT WINDIR LANG LC_ALL "
        "LD_LIBRARY_PATH LD_PRELOAD PYTHONHOME PYTHONPATH VIRTUAL_ENV CONDA_PREFIX PSMODULEPATH PACKHORSE_HOME"
    ).split()
)
"""What a caller's whole environment says about its own system, and would only mislead a program on the other."""


def learn(cluster: Cluster, node: Node) -> None:
    """After the node has come, gone or changed."""
    if node.hardware.system is System.WINDOWS and node.name in cluster.nodes:
        cluster.systems.windows_nodes.add(node.name)
    else:
        cluster.systems.windows_nodes.discard(node.name)
    cluster.systems.spans_both.clear()


def choices(cluster: Cluster, job: Job, spec: JobSpec | None = None) -> list[Selector]:
    """The job's choices of nodes, each within one system unless the job asks for both by name."""
    selectors, spec = Selector.choices(job, spec), spec or job.spec
    if not cluster.systems.windows_nodes or _names_both(spec):
        return selectors
    system = _preference(cluster, job, spec)
    return [replace(each, system=system) if _spans_both(cluster, spec, each) else each for each in selectors]


def check(cluster: Cluster, selectors: list[Selector], tasks: list[TaskSpec]) -> None:
    """The node would refuse such a task too, but by then `srun` has been told that it has its cores."""
    if cluster.systems.windows_nodes and any(syntax_of(task).is_slurm_job or task.allocation_only for task in tasks):
        admitted = {name for name, node in cluster.nodes.items() for each in selectors if not each.why_not(node)}
        if admitted and admitted <= cluster.systems.windows_nodes:
            raise InvalidRequest("Slurm's commands need Linux nodes, and all that it may use run Windows.")


def explain(selector: Selector) -> str:
    if (system := selector.system) is None:
        return ""
    return f" It keeps to {system} nodes. A job that is meant for the others names the group {system.other.group}."


def translated(order: Start, system: System) -> Start:
    """For a node of another system than the client's, whose folder and variables the task has brought along."""
    if not syntax_of(order.task).has_client_paths:  # The other interfaces send only what the user typed.
        return order

    def local(path: str) -> str:
        """One that PathMap does not cover stays as it is, for the node to refuse."""
        if system_of(path) is None:
            return path.replace("\\", "/")
        if system_of(path) is system:
            return path
        return (linux_path if system is System.LINUX else windows_path)(path, order.path_map) or path

    paths = {name: local(getattr(order.task, name)) for name in ("workdir", "stdin", "stdout", "stderr")}
    return replace(
        order,
        task=replace(order.task, **paths),
        inheritance=None,
        job_env={name: value for name, value in order.job_env.items() if name.upper() not in _OF_ONE_SYSTEM},
    )


def _names_both(spec: JobSpec) -> bool:
    return set(map(str.lower, chain(spec.node_groups, *constraint_choices(spec.constraint)))) >= _BOTH_GROUPS


def _preference(cluster: Cluster, job: Job, spec: JobSpec) -> System:
    """A job that has begun on one system stays there, whatever nodes join later."""
    names = chain(job.allocations, job.graph.required_nodes, job.used_nodes)
    node = next(filter(None, map(cluster.nodes.get, names)), None)
    return node.hardware.system if node else spec.submitted_from


def _spans_both(cluster: Cluster, spec: JobSpec, selector: Selector) -> bool:
    """Only names count. A job must not change systems because the nodes of its own are small, busy or down."""
    reserved = cluster.reservations.get(spec.reservation)
    named = Selector(
        selector.requested,
        groups=selector.groups,
        in_any_group=selector.in_any_group,
        constraint=selector.constraint,
        within=reserved.nodes if reserved else None,
    )
    if named not in cluster.systems.spans_both:
        if len(cluster.systems.spans_both) > 1000:
            cluster.systems.spans_both.clear()
        found = {node.hardware.system for node in cluster.nodes.values() if not named.why_not(node)}
        cluster.systems.spans_both[named] = len(found) > 1
    return cluster.systems.spans_both[named]
