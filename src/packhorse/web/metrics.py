"""/metrics, for Prometheus. A scraper calls as the API's clients do, and learns only what any user could."""

from collections.abc import Iterator, Mapping
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from packhorse.head.api.access_routes import get_health
from packhorse.head.api.routing import Call, invoke
from packhorse.head.api.summary_routes import get_census
from packhorse.head.context import Site
from packhorse.model.api.summaries import Census


class _Cluster(Collector):
    def __init__(self, census: Census, problem: str) -> None:
        self._census, self._problem = census, problem

    def collect(self) -> Iterator[Metric]:
        census = self._census
        yield _by_state("packhorse_nodes", "Nodes.", census.nodes)
        yield _by_state("packhorse_jobs", "Jobs that have not ended.", census.jobs)
        yield GaugeMetricFamily("packhorse_cores", "Cores of the nodes that are Online or Draining.", census.cores)
        yield GaugeMetricFamily("packhorse_cores_busy", "Cores that jobs hold.", census.busy_cores)
        yield GaugeMetricFamily("packhorse_gpus", "GPUs of the nodes that are Online or Draining.", census.gpus)
        yield GaugeMetricFamily("packhorse_gpus_busy", "GPUs that jobs hold.", census.busy_gpus)
        yield CounterMetricFamily("packhorse_jobs_created", "Jobs that were ever created.", census.last_job_id)
        yield GaugeMetricFamily("packhorse_head_read_only", "1 while the head refuses changes.", bool(self._problem))


async def serve(site: Site, request: web.Request) -> web.Response:
    if request.path != "/metrics":
        raise web.HTTPNotFound
    if request.method not in ("GET", "HEAD"):
        raise web.HTTPMethodNotAllowed(request.method, ["GET"])
    call = Call(site, await site.callers.identify(request), None)
    registry = CollectorRegistry()
    registry.register(_Cluster(await invoke(get_census, call), (await invoke(get_health, call)).problem))
    ProcessCollector(registry=registry)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})


def _by_state(name: str, about: str, counts: Mapping[Any, int]) -> Metric:
    family = GaugeMetricFamily(name, about, labels=["state"])
    for state, count in counts.items():
        family.add_metric([str(state)], count)
    return family
