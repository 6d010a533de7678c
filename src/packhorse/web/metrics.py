"""/metrics, for Prometheus. A scraper calls as the API's clients do, and learns only what any user could."""

from collections.abc import Iterator, Mapping
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from packhorse.head.api.access_routes import get_health
from packhorse.head.api.routing import Call
from packhorse.head.api.summary_routes import get_summary
from packhorse.head.context import HeadContext
from packhorse.model.api.summaries import ClusterSummary


class _Cluster(Collector):
    def __init__(self, summary: ClusterSummary, problem: str) -> None:
        self._summary, self._problem = summary, problem

    def collect(self) -> Iterator[Metric]:
        summary = self._summary
        yield _by_state("packhorse_nodes", "Nodes.", summary.nodes)
        yield _by_state("packhorse_jobs", "Jobs that have not ended.", summary.jobs)
        yield GaugeMetricFamily("packhorse_cores", "Cores of the nodes that are Online or Draining.", summary.cores)
        yield GaugeMetricFamily("packhorse_cores_busy", "Cores that jobs hold.", summary.busy_cores)
        yield GaugeMetricFamily("packhorse_gpus", "GPUs of the nodes that are Online or Draining.", summary.gpus)
        yield GaugeMetricFamily("packhorse_gpus_busy", "GPUs that jobs hold.", summary.busy_gpus)
        yield CounterMetricFamily("packhorse_jobs_created", "Jobs that were ever created.", summary.last_job_id)
        yield GaugeMetricFamily("packhorse_head_read_only", "1 while the head refuses changes.", bool(self._problem))


async def serve(context: HeadContext, request: web.Request) -> web.Response:
    if request.path != "/metrics":
        raise web.HTTPNotFound
    if request.method not in ("GET", "HEAD"):
        raise web.HTTPMethodNotAllowed(request.method, ["GET"])
    call = Call(context, await context.callers.identify(request), None)
    registry = CollectorRegistry()
    registry.register(_Cluster(await call.ask(get_summary), (await call.ask(get_health)).problem))
    ProcessCollector(registry=registry)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})


def _by_state(name: str, about: str, counts: Mapping[Any, int]) -> Metric:
    family = GaugeMetricFamily(name, about, labels=["state"])
    for state, count in counts.items():
        family.add_metric([str(state)], count)
    return family
