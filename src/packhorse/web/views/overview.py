"""The first page: how full the cluster is, and what needs attention."""

from datetime import UTC, datetime

from packhorse.head.api.access_routes import get_health
from packhorse.head.api.job_routes import list_jobs
from packhorse.head.api.node_pool_routes import list_pools
from packhorse.head.api.summary_routes import get_summary, list_load, search_nodes
from packhorse.model.api import JobFilter
from packhorse.model.api.node_pools import PoolState
from packhorse.model.api.summaries import FoundNodes, LoadQuery, NodeSearch, Period
from packhorse.model.spec.states import JobState, NodeState
from packhorse.web import drawings
from packhorse.web.visits import Page, Visit, page

_LISTED = 6
_TROUBLED = [NodeState.UNREACHABLE, NodeState.DRAINED, NodeState.DRAINING]


@page("/")
async def overview(visit: Visit) -> Page:
    period = visit.choice("period", {period.value: period for period in Period})
    summary, loads = await visit.ask(get_summary), await visit.ask(list_load, LoadQuery(period=period))
    troubled = FoundNodes([], 0)
    if any(summary.nodes[state] for state in _TROUBLED):
        troubled = await visit.ask(search_nodes, NodeSearch(state=_TROUBLED, limit=_LISTED))
    failed = JobFilter(state=[JobState.FAILED], ended_within=86_400, limit=_LISTED, folded=True)
    values = {
        "summary": summary,
        "period": period,
        "since": datetime.fromtimestamp(loads[0].time, UTC),
        "cores": drawings.chart([*(load.busy_cores for load in loads), summary.busy_cores], summary.cores),
        "gpus": drawings.chart([*(load.busy_gpus for load in loads), summary.busy_gpus], summary.gpus),
        "queue": drawings.chart([*(load.queued_jobs for load in loads), summary.jobs[JobState.QUEUED]], 0),
        "problem": (await visit.ask(get_health)).problem,
        "troubled": troubled,
        "pools": [pool for pool in await visit.ask(list_pools) if pool.state is PoolState.BACKING_OFF],
        "failed": await visit.ask(list_jobs, failed),
        "running": await visit.ask(list_jobs, JobFilter(state=[JobState.RUNNING], limit=_LISTED)),
    }
    return Page("overview.html", values, refresh=2)
