"""What must hold between any two events. Tests run this after each one; it is too slow for production."""

from collections import Counter

from packhorse.model.protocol.hooks import Hook
from packhorse.model.records import LEAVING, Stage
from packhorse.model.spec.states import JobState, TaskState, Unit
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.state import Job, Lease, Node, StepShare, Task


def check_invariants(cluster: Cluster) -> None:
    assert not cluster.unsettled
    for node in cluster.nodes.values():
        _check_node(cluster, node)
    for job in cluster.jobs.values():
        _check_job(cluster, job)
    assert cluster.leases == {lease.id: lease for job in cluster.jobs.values() for lease in job.leases.values()}
    assert +cluster.jobs_by_owner == Counter(job.owner for job in cluster.jobs.values() if not job.state.ended)
    assert cluster.hooks == {run.id: run for node in (cluster.head, *cluster.nodes.values()) for run in node.hooks}
    for throttle in cluster.throttles.values():
        assert len(throttle.admitted) == throttle.limit or (
            0 < len(throttle.admitted) < throttle.limit and not throttle.waiting
        )
    assert cluster.free_cores == sum(node.count(Unit.CORE, node.free) for node in cluster.open_nodes.values())
    assert cluster.charges == sum((Counter(job.charges) for job in cluster.jobs.values()), Counter())
    assert cluster.endings == sorted((job.ends_at, job.id) for job in cluster.jobs.values() if job.ends_at is not None)
    assert all(
        job.holdings for jobs in (cluster.elastic, cluster.idlers, *cluster.running.values()) for job in jobs.values()
    )
    for parent, children in cluster.children.items():
        assert children and all(parent in cluster.jobs[child].awaited_jobs for child in children)


def _check_node(cluster: Cluster, node: Node) -> None:
    owned = [*node.free, *(core for holding in node.holdings.values() for core in holding.cores)]
    assert sorted(owned) == sorted(node.slots), f"{node.name} has lost or shared a core"
    assert (node.name in cluster.open_nodes) == bool(node.count(Unit.CORE, node.free) and node.usable)
    assert not node.console or any(each.uses_console for each in node.holdings.values()), "a console was left open"
    for work_id, each in node.work.items():
        if isinstance(each, Lease):
            assert each.sent and each.node == node.name
        elif isinstance(each, StepShare):
            step = each.step
            assert cluster.leases[step.lease].live_steps[step.id].shares[node.name] is each
            assert not each.running[work_id].result
    assert node.debts == {run.id: run for run in node.hooks if run.command.hook is Hook.EPILOG and not run.awaited}
    jobs = [(cluster.jobs[job_id], holding) for job_id, holding in node.holdings.items()]
    assert all(node.user in ("", job.run_as) for job, _ in jobs), (
        f"{node.name} serves an account that did not borrow it"
    )
    assert not node.source or node.name in cluster.sources[node.source].names
    reserved = sum(node.count(job.unit, holding.cores) * job.spec.process_memory for job, holding in jobs)
    reserved += sum(job.spec.node_memory for job, _ in jobs)
    assert node.reserved_mb == reserved <= node.hardware.memory_mb, f"{node.name} has lost or overbooked memory"
    work = [lease for holding in node.holdings.values() for lease in holding.leases.values()]
    if any(lease.task.spec.runs_alone for lease in work):
        assert work == [node.sole_lease], f"an exclusive task shares {node.name}"
    if any(cluster.jobs[job_id].spec.exclusive for job_id in node.holdings):
        assert len(node.holdings) == 1, f"an exclusive job shares {node.name}"


def _check_job(cluster: Cluster, job: Job) -> None:
    held = busy = 0
    for name, holding in job.holdings.items():
        node = cluster.nodes[name]
        used = [core for lease in holding.leases.values() for core in lease.cores[name]]
        assert node.holdings[job.id] is holding
        assert holding.cores and sorted([*used, *holding.idle]) == sorted(holding.cores)
        running = (lease for lease in holding.leases.values() if lease.sent and not lease.task.spec.allocation_only)
        assert holding.stage is Stage.READY or not any(lease.node == name for lease in running)
        assert holding.hook is None or cluster.hooks[holding.hook.id].job is job
        assert (name in job.idle_holdings) == (bool(holding.idle) and holding.stage not in LEAVING)
        held += node.count(job.unit, holding.cores) * (holding.stage not in LEAVING)
        busy += node.count(job.unit, used)
    assert (job.held, job.busy) == (held, busy)
    assert job.busy <= job.maximum
    assert not job.spec.single_node or len(job.holdings) <= 1
    if job.state is JobState.QUEUED:  # It may wait for the activation filter.
        assert all(each.stage is Stage.WAITING for each in job.holdings.values()) and not job.hook
    if not job.submitted:
        assert not (job.holdings or job.leases or job.hook or job.ending), (
            f"job {job.id} is {job.state} but holds cores"
        )
    if job.state in (JobState.CANCELING, JobState.FINISHING):
        assert job.ending and (job.holdings or job.leases or job.hook), f"job {job.id} is stuck in {job.state}"
    assert not job.stale
    for task in job.tasks:
        _check_task(job, task)


def _check_task(job: Job, task: Task) -> None:
    ledger = task.ledger
    leased = [number for lease in task.leases.values() for number in lease.numbers]
    assert len(set(leased)) == len(leased) and not any(number in ledger.pending for number in leased)
    assert len(ledger.pending) + len(leased) + task.finished + task.failed + task.canceled == task.total
    assert task.running == sum(lease.sent for lease in task.leases.values())
    if not task.spec.type.per_resource:
        assert (task.failed, task.canceled) == (len(ledger.failed), len(ledger.interrupted) + len(ledger.withdrawn))
    if not task.spec.is_rerunnable:
        assert all(len(lease.numbers) <= 1 for lease in task.leases.values()), "work was prefetched"
    if job.state.ended:
        assert task.state.ended or task.state is TaskState.CONFIGURING
    blocked = any(name in job.awaited_names for name in task.spec.depends_on)
    if job.spec.fail_dependent_tasks:
        blocked |= any(name in job.unsuccessful_names for name in task.spec.depends_on)
    assert (task.id in job.ready) == (task.has_work and not blocked)
