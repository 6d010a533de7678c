"""What runs claim beside their slots: memory that grows, shares of a GPU, and a site's own resources."""

from collections import Counter

import pytest

from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.values import Resources, Sweep
from packhorse.model.templates.template import Item, Template
from packhorse.scheduler import events, requirements
from packhorse.scheduler.execution import growth
from packhorse.scheduler.handlers import node_admin, quota_requests
from packhorse.scheduler.placement import estimates
from packhorse.store.history import usage
from tests.support.world import USER, World


def cluster(cores=8, gpus=2, memory_mb=8000, **settings):
    world = World(nodes=0, heartbeat_interval=1800, **settings)
    world.add_node("n1", cores, memory_mb=memory_mb, gpus=gpus)
    return world


def sweep(command="sleep 100", runs=20):
    return TaskSpec(command, sweep=Sweep(1, runs))


def running(world, job):
    return [launch for launch in world.launched(job) if not launch.end_time]


def devices(world, job):
    return Counter(tuple(launch.order.gpus) for launch in running(world, job))


def sizes(world, job, number=1):
    return [launch.order.memory_mb for launch in world.launched(job) if launch.number == number]


def restart(world):
    world.kill_head()
    world.start_head()
    world.advance(1)


def refusal(world, *tasks, **job):
    specs = [TaskSpec(task) if isinstance(task, str) else task for task in tasks]
    try:
        return world.ask(events.CreateJob(USER, api.NewJob(spec=JobSpec(**job), tasks=specs))).rejection
    except InvalidRequest as error:
        return str(error)


def test_only_the_run_that_was_killed_grows_and_it_keeps_its_retries_across_restarts():
    world = cluster()
    job = world.submit(sweep("sleep 3 eat 3000 if 2", 4), process_memory=1000, memory_ceiling=8000)
    for _ in range(12):
        restart(world)
    assert world.job(job).state == "Finished"
    assert [sizes(world, job, number) for number in (1, 2, 3)] == [[1000], [1000, 2000, 4000], [1000]]
    assert world.launched(job)[-1].order.retries[2].failures == 0


def test_short_runs_that_share_a_lease_do_not_take_one_that_has_grown_along():
    world = cluster(cores=2)
    job = world.submit(sweep("eat 150 if 70", 300), process_memory=100, memory_ceiling=800)
    world.advance(5)
    assert world.job(job).state == "Finished"
    assert [(each.number, each.order.memory_mb) for each in world.launched(job) if each.order.memory_mb > 100] == [
        (70, 200)
    ]


def test_grown_memory_is_reserved_and_charged_and_a_run_waits_until_it_is_free():
    world = cluster(memory_mb=4000)
    world.set_quota(f"user:{USER}", memory_mb=9000)
    other = world.submit("sleep 50", process_memory=2500, user="bob")
    job = world.submit("sleep 10 eat 2000", process_memory=1000, memory_ceiling=2000)
    world.advance(30)
    assert sizes(world, job) == [1000] and "too little memory free" in world.why(job)
    world.advance(25)
    assert (world.job(other).state, sizes(world, job)) == ("Finished", [1000, 2000])
    assert world.query(node_admin.describe, "n1").free_memory_mb == 2000
    assert world.query(quota_requests.listing)[0].used.memory_mb == 2000


@pytest.mark.parametrize(
    ("ceiling", "quota", "tried", "bound"),
    [
        (3000, None, [1000, 2000, 3000], "its ceiling is 3,000 MB"),
        (64000, None, [1000, 2000, 4000, 5000], "the largest node that it may use is 5,000 MB"),
        (64000, 1500, [1000, 1500], f"the quota of user:{USER} is 1,500 MB"),
    ],
)
def test_a_run_that_can_have_no_more_fails_and_says_why(ceiling, quota, tried, bound):
    world = cluster(memory_mb=5000)
    if quota:
        world.set_quota("user:*", memory_mb=quota)
    job = world.submit("eat 99999", process_memory=1000, memory_ceiling=ceiling)
    world.advance(5)
    assert (world.job(job).state, sizes(world, job)) == ("Failed", tried)
    assert bound in world.subtasks(job)[0].error_message


def test_a_kill_for_memory_does_not_have_every_node_judged(monkeypatch):
    world, judged, why_not = cluster(), [], requirements.Selector.why_not
    for number in range(2, 50):
        world.add_node(f"n{number}", 1, memory_mb=4000)
    job = world.submit("sleep 5 eat 1500", process_memory=1000, memory_ceiling=64000)
    (lease,) = world.scheduler.cluster.jobs[job].leases.values()
    monkeypatch.setattr(requirements.Selector, "why_not", lambda *given: judged.append(given) or why_not(*given))
    assert (8000, "the largest node that it may use") in growth._bounds(world.scheduler.cluster, lease)
    assert len(judged) == 1


def test_a_run_grows_only_as_far_as_leaves_room_for_the_minimum_of_its_single_node_job():
    world = cluster(memory_mb=5000)
    wishes = {"single_node": True, "resources": Resources(3)}
    job = world.submit("eat 9999", process_memory=1000, memory_ceiling=8000, **wishes)
    world.advance(5)
    assert (world.job(job).state, sizes(world, job)) == ("Failed", [1000, 2000, 3000])


def test_a_templates_limit_on_memory_holds_for_the_ceiling():
    world = cluster()
    world.ask(events.PutTemplate(Template(name="small", items={"EstimatedProcessMemory": Item(default="0", max=2000)})))
    assert not refusal(world, "true", template="small", process_memory=1000, memory_ceiling=2000)
    assert "EstimatedProcessMemory" in refusal(
        world, "true", template="small", process_memory=1000, memory_ceiling=4000
    )


@pytest.mark.parametrize(("share", "runs"), [(0.25, 4), (1 / 3, 3), (0.4, 2), (1 / 6, 6), (0.1, 10)])
def test_shares_fill_a_device_and_never_span_two(share, runs):
    world = cluster(cores=32)
    job = world.submit(sweep(runs=30), gpu_share=share)
    restart(world)
    assert devices(world, job) == {(0,): runs, (1,): runs}
    assert "too little of a GPU free" in world.why(job)


def test_an_overbooked_gpu_breaks_an_invariant(monkeypatch):
    monkeypatch.setattr(requirements, "GPU_PARTS", 2 * requirements.GPU_PARTS)
    with pytest.raises(AssertionError, match="overbooked"):
        cluster().submit(sweep(), gpu_share=0.5)


@pytest.mark.parametrize(("mixed", "device"), [(False, 1), (True, 0)])
def test_jobs_of_one_account_share_a_device_and_others_only_if_the_site_says_so(mixed, device):
    world = cluster(share_gpus_between_users=mixed)
    jobs = [world.submit("sleep 100", gpu_share=0.25, user=user) for user in (USER, USER, "bob")]
    assert [running(world, job)[0].order.gpus for job in jobs] == [[0], [0], [device]]


def test_a_whole_gpu_is_never_a_shared_one_and_later_shares_do_not_starve_it():
    world = cluster(gpus=1)
    world.submit("sleep 10", gpu_share=0.25, runtime=20)
    whole = world.submit(TaskSpec("sleep 10", gpus=1))
    later, brief = world.submit(sweep(), gpu_share=0.25), world.submit("sleep 1", gpu_share=0.25, runtime=2)
    plain = world.submit("sleep 1")
    assert [len(world.launched(job)) for job in (whole, later, brief, plain)] == [0, 0, 1, 1]
    world.advance(11)
    assert (len(running(world, whole)), world.launched(later)) == (1, [])


def test_a_whole_gpu_preempts_all_the_shares_of_one_device_and_no_more():
    world = cluster(cores=12, preemption="Immediate")
    low = world.submit(sweep(runs=8), gpu_share=0.25, priority=1000)
    high = world.submit(TaskSpec("sleep 100", gpus=1), priority=3000)
    world.advance(20)
    (device,) = running(world, high)[0].order.gpus
    assert devices(world, low) == {(1 - device,): 4} and len(world.launched(low)) == 8


def test_quotas_and_accounts_count_the_fraction_across_a_restart():
    world = cluster()
    world.set_quota("user:*", gpus=1)
    job = world.submit(sweep(runs=4), gpu_share=0.3)
    world.advance(49)
    restart(world)
    assert len(running(world, job)) == 3 and "In use: 0.9 GPUs, and it needs 0.3 GPUs more" in world.why(job)
    live = world.read(usage.job_usage, job, world.now + world.wall_offset).lives[-1]
    assert (live.gpus, round(live.gpu_seconds)) == (0.9, 45)
    world.advance(200)
    assert round(world.read(usage.job_usage, job, world.now + world.wall_offset).lives[-1].gpu_seconds) == 120
    assert world.scheduler.cluster.shares[USER].slots == 0


def test_nodes_count_their_own_resources_and_a_waiter_keeps_no_cores_idle():
    world = cluster(gpus=0, node_resources={"scratch": 100, "n2/scratch": 250})
    world.add_node("n2", 8)
    job = world.submit(sweep(), consumables={"Scratch": 100})
    restart(world)
    assert Counter(launch.node for launch in running(world, job)) == {"n1": 1, "n2": 2}
    assert "scratch=100" in world.why(job) and "too little scratch free" in world.why(job)
    assert len(running(world, world.submit(sweep()))) == 13


def test_small_claims_do_not_starve_a_large_one_and_its_start_is_foreseen():
    world = cluster(node_resources={"scratch": 10})
    world.submit("sleep 10", consumables={"scratch": 3}, runtime=60)
    large = world.submit("sleep 10", consumables={"scratch": 10})
    small = world.submit(sweep(), consumables={"scratch": 1})
    start = world.query(estimates.expected_starts)[0]
    assert (start.job_id, round(start.time.timestamp() - world.wall_offset)) == (large, 60)
    world.advance(11)
    assert (len(running(world, large)), world.launched(small)) == (1, [])


def test_a_job_does_not_preempt_for_cores_while_an_earlier_one_waits_for_its_resource():
    world = cluster(cores=2, node_resources={"scratch": 10}, preemption="Immediate")
    world.submit("sleep 100", consumables={"scratch": 3}, priority=4000)
    low = world.submit("sleep 100", priority=1000)
    for amount in (10, 1):
        world.submit("true", consumables={"scratch": amount}, priority=3000)
    world.advance(50)
    assert len(running(world, low)) == len(world.launched(low)) == 1


def test_runs_and_licences_draw_on_one_count_of_the_cluster():
    world = cluster(licenses={"DB": 7})
    world.add_node("n2", 8)
    world.submit("sleep 30", licenses=("db:2",))
    job = world.submit(sweep(runs=6), consumables={"db": 2})
    restart(world)
    assert len(running(world, job)) == 2 and "of 7, 6 are in use" in world.why(job)
    world.advance(30)
    assert len(running(world, job)) == 3
    world.advance(300)
    assert world.job(job).state == "Finished"


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"consumables": {"scrach": 1}}, "Did you mean scratch"),
        ({"consumables": {"scratch": 11}}, "without scratch=11"),
        ({"consumables": {"db": 3}}, "the cluster has 2"),
        ({"gpu_share": 0.5}, "without a GPU"),
        ({"memory_ceiling": 100}, "a size to start from"),
    ],
)
def test_what_can_never_fit_is_refused_at_once(job, cause):
    assert cause in refusal(cluster(gpus=0, licenses={"db": 2}, node_resources={"scratch": 10}), "true", **job)
