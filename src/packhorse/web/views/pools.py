"""The page of pools: those that borrow nodes, and those that share out the cluster's own cores."""

import shlex

from packhorse.head.api import node_pool_routes as native
from packhorse.head.api.cluster_routes import get_parameters
from packhorse.model.api.node_pools import Pool, PoolChange, PoolRemoval
from packhorse.model.spec import grammar as g
from packhorse.slurm import units
from packhorse.web.forms import Form
from packhorse.web.views.job_actions import reported
from packhorse.web.visits import Outcome, Page, Visit, action, page

_WORDS = g.Grammar("words, quoted as in a shell", lambda text: tuple(shlex.split(text)))
_SIZE = g.Grammar("a size, such as 500M or 16G", units.parse_megabytes)


@page("/pools")
async def pools_page(visit: Visit) -> Page:
    parameters = await visit.ask(get_parameters)
    values = {
        "pools": await visit.ask(native.list_pools),
        "weights": g.COUNTS.parse(parameters["Pools"]),
        "weights_count": g.BOOLEAN.parse(parameters["EnablePools"]),
        "may_edit": visit.may(native.add_pool),
    }
    return Page("pools.html", values, refresh=2)


@action("/pools")
async def add(visit: Visit, form: Form) -> Outcome:
    pool = Pool(
        name=form.parsed("name", "A name", g.TEXT, required=True),
        time_limit=int(form.parsed("time_limit", "A time limit", g.RUN_TIME, required=True) or 0),
        max_nodes=form.parsed("max_nodes", "The most nodes", g.INTEGER, required=True),
        partition=form.text("partition").strip(),
        cores=form.parsed("cores", "The number of cores", g.INTEGER),
        memory_mb=form.parsed("memory_mb", "The memory", _SIZE),
        gpus=form.parsed("gpus", "The number of GPUs", g.INTEGER) or 0,
        groups=g.NAMES.parse(form.text("groups")),
        options=form.parsed("options", "The options", _WORDS) or (),
        user=form.text("user").strip(),
    )
    with form.sending():
        return reported(await visit.ask(native.add_pool, pool), f"Added the pool {pool.name}.")


@action("/pools/{name}")
async def resize(visit: Visit, form: Form, name: str) -> Outcome:
    change = PoolChange(max_nodes=form.parsed("max_nodes", "The most nodes", g.INTEGER, required=True))
    with form.sending("max_nodes"):
        return reported(await visit.ask(native.change_pool, name, change), f"Changed the pool {name}.", "/pools")


@action("/pools/{name}/remove")
async def remove(visit: Visit, form: Form, name: str) -> Outcome:
    return reported(await visit.ask(native.remove_pool, name, PoolRemoval()), f"Giving back all that {name} has.")
