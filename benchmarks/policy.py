"""Measures the scheduling policies on the real core with a simulated clock. No store, link or process takes part.

Usage: policy.py [replay|cost]
"""

import gc
import heapq
import random
import resource
import statistics
import subprocess
import sys
import time
from itertools import count

from packhorse.model import api
from packhorse.model.protocol.messages import (
    AttemptResult,
    Core,
    Desire,
    Hardware,
    Heartbeat,
    Hello,
    Outcome,
    Report,
    Start,
)
from packhorse.model.records import ClusterRecord, Snapshot
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import Mode
from packhorse.model.spec.values import Resources, Sweep
from packhorse.scheduler import events
from packhorse.scheduler.core import Scheduler

CORES = 16
POLICIES = {
    "first come": {"backfill_depth": 0},
    "backfill": {},
    "Balanced": {"mode": Mode.BALANCED, "rebalancing_interval": 60},
}
SHORTEST_SECONDS = 10
"""Bounded slowdown takes any shorter job for one of this length."""


class Machine:
    """A cluster whose tasks take as many seconds as their commands say."""

    def __init__(self, nodes, **settings):
        cluster = ClusterRecord(settings=Settings(heartbeat_interval=86_400, inactivity_count=9999, **settings), env={})
        self.now, self.wake_at = 0.0, 0.0
        self.scheduler = Scheduler(Snapshot(cluster), "e", events.Instant(0, 0))
        self.agenda, self.order, self.running = [], count(), {}
        self.started, self.ended, self.useful = {}, {}, []
        hardware = Hardware(tuple(Core(number, 0, (number,)) for number in range(CORES)), 65_536)
        for number in range(nodes):
            self.handle(events.NodeConnected(Hello(0, f"n{number}", 0, hardware, "", Heartbeat([], []))))

    def at(self, when, event):
        heapq.heappush(self.agenda, (when, next(self.order), event))

    def handle(self, event, flush=True):
        self.scheduler.handle(event, events.Instant(self.now, self.now))
        while flush:
            decisions = self.scheduler.flush()
            self.wake_at, flush = decisions.wake_at, self.scheduler.cluster.agenda.wants_pass
            for job in decisions.changes.jobs.values():
                if job.state.ended:
                    self.ended[job.id] = self.now
            for node, orders in decisions.orders.items():
                for order in orders:
                    self.obey(node, order)

    def obey(self, node, order):
        if isinstance(order, Start):
            self.started.setdefault(order.job_id, self.now)
            self.running[order.work_id] = order
            seconds = float(order.task.command)
            result = AttemptResult(order.numbers[0], Outcome.EXITED, 0, "", self.now, seconds)
            self.at(self.now + seconds, events.NodeSpoke(node, Report(order.work_id, [result])))
        elif isinstance(order, Desire) and order.state.stop:
            for work_id in filter(self.running.__contains__, order.work_ids):
                result = AttemptResult(self.running[work_id].numbers[0], Outcome.STOPPED)
                self.at(self.now, events.NodeSpoke(node, Report(work_id, [result])))

    def step(self):
        """Handle the next event, and return it."""
        if self.wake_at < self.agenda[0][0]:
            self.now, event = self.wake_at, events.Tick()
        else:
            self.now, _, event = heapq.heappop(self.agenda)
        if isinstance(event, events.NodeSpoke):
            order, (result,) = self.running.pop(event.message.work_id, None), event.message.results
            if order and result.outcome is Outcome.EXITED:  # The work of a run that was preempted is wasted.
                self.useful.append((result.start_time, self.now, sum(cores for _, cores in order.nodes)))
        self.handle(event)
        return event


def random_job(rng, widest):
    """A job, its core-seconds, and how long it would take on an empty cluster. Users overstate run times."""
    kind, seconds = rng.random(), min(rng.lognormvariate(7, 1.2), 43_200) + 1
    if kind < 0.1:
        runs, seconds, width = rng.randint(20, 200), seconds / 5 + 1, 32
        task, alone = TaskSpec(str(seconds), sweep=Sweep(1, runs)), seconds * -(-runs // width)
        spec, work = JobSpec(resources=Resources(1, width)), runs * seconds
    else:
        cores = rng.choice(
            [1, 1, 2, 4] if kind < 0.6 else [8, 16, 32] if kind < 0.93 else [widest // 4, widest // 2, widest]
        )
        task, alone, work = TaskSpec(str(seconds), resources=Resources(cores, cores)), seconds, cores * seconds
        spec = JobSpec(runtime=seconds * rng.uniform(1.1, 3))
    return events.CreateJob(f"user{rng.randrange(20)}", api.NewJob(spec=spec, tasks=[task])), work, alone


def replay_once(settings, load, seed, nodes=64, length=1500):
    rng, machine = random.Random(seed), Machine(nodes, **settings)
    jobs = [random_job(rng, nodes * CORES // 2) for _ in range(length)]
    gap, arrivals = statistics.mean(work for _, work, _ in jobs) / (nodes * CORES * load), [0.0]
    for event, _, _ in jobs:
        machine.at(arrivals[-1], event)
        arrivals.append(arrivals[-1] + rng.expovariate(1 / gap))
    while machine.agenda:
        machine.step()
    assert len(machine.ended) == length
    # Utilisation leaves out the first tenth of the arrivals, when the cluster fills, and all that follows the last.
    first, last = arrivals[length // 10], arrivals[-1]
    busy = sum(max(0, min(end, last) - max(start, first)) * cores for start, end, cores in machine.useful)
    waits = [machine.started[job + 1] - arrivals[job] for job in range(length)]
    slowdowns = [
        max(1, (machine.ended[job + 1] - arrivals[job]) / max(alone, SHORTEST_SECONDS))
        for job, (_, _, alone) in enumerate(jobs)
    ]
    return busy / ((last - first) * nodes * CORES), statistics.mean(waits) / 60, statistics.mean(slowdowns)


def replay():
    for load in (0.7, 1.3):
        print(f"Offered load {load:.0%}: utilisation, mean wait, bounded slowdown; the means of three seeds")
        for name, settings in POLICIES.items():
            used, wait, slowdown = map(
                statistics.mean, zip(*(replay_once(settings, load, seed) for seed in range(3)), strict=True)
            )
            print(f"  {name:<12}{used:>7.1%}{wait:>9,.0f} min{slowdown:>8.1f}", flush=True)


def cost_once(nodes, queued):
    """Prints the CPU microseconds for a submit and for a task's end, and the peak megabytes."""
    gc.set_threshold(50_000, 20, 20)  # As the head does.
    rng, machine = random.Random(1), Machine(nodes, fair_share=True)
    cluster = machine.scheduler.cluster
    while len(cluster.jobs) - sum(map(len, cluster.holders.by_priority.values())) < queued:
        for number in range(500):
            machine.handle(random_job(rng, 256)[0], flush=number == 499)
    submits, ends = [], []
    while len(ends) < 3000:
        began = time.process_time()
        if isinstance(machine.step(), events.NodeSpoke):
            ends.append(time.process_time() - began)
        event, began = random_job(rng, 256)[0], time.process_time()
        machine.handle(event)
        submits.append(time.process_time() - began)
    print(
        statistics.mean(submits) * 1e6,
        statistics.mean(ends) * 1e6,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )


def cost():
    def measure(*size):
        done = subprocess.run([sys.executable, __file__, *map(str, size)], check=True, capture_output=True)
        return list(map(float, done.stdout.split()))

    small, large = measure(500, 10_000), measure(5000, 100_000)
    print("100,000 queued jobs on 5,000 nodes, against 10,000 on 500")
    for name, before, after in zip(("a submit", "a task's end"), small, large, strict=False):
        print(f"  {name:<14}{after:>7,.0f} µs against {before:,.0f} µs: {after / before:.2f} x (target: at most 2 x)")
    print(f"  peak memory   {large[2]:>7,.0f} MB (target: under 1 GB)")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        cost_once(*map(int, sys.argv[1:]))
    else:
        for name in sys.argv[1:] or ("replay", "cost"):
            {"replay": replay, "cost": cost}[name]()
