"""The routes behind Slurm's accounting commands. A job sees itself and those that it submitted, as in any listing."""

import time

from packhorse.head.api.routing import Call, route
from packhorse.head.auth import permissions
from packhorse.head.auth.callers import Kind
from packhorse.head.auth.permissions import Access
from packhorse.model import api
from packhorse.model.api.accounts import AccountRequest, AccountSearch, Association, JobAccount
from packhorse.model.protocol.hooks import HEAD_HOST
from packhorse.model.spec.states import JobState
from packhorse.scheduler.cluster import Cluster
from packhorse.scheduler.resources import fair_share
from packhorse.store.history import accounts


@route("POST", "/accounts/search", Access.SEE_CLUSTER, audited=False, internal=True)
async def search_accounts(call: Call, body: AccountSearch) -> list[int]:
    """The ids of the jobs that match, in order."""
    if body.mine and call.caller.kind is Kind.USER and not permissions.is_administrator(call.caller):
        body.users = (call.user,)
    return await call.context.head.store.read(accounts.search, body, _visible(call), call.caller.job_id)


@route("POST", "/accounts", Access.SEE_CLUSTER, audited=False, internal=True)
async def list_accounts(call: Call, body: AccountRequest) -> list[JobAccount]:
    """These jobs, with their lives and steps."""
    head = call.context.head
    found = await head.store.read(accounts.accounts, body, _visible(call), call.caller.job_id, time.time())
    for account in found:
        if account.job.state is JobState.QUEUED:
            account.job.pending = head.scheduler.pending_reason(account.job.id)
        if not permissions.owns(call.caller, account.job):
            account.job = permissions.redacted(account.job)
    return found


@route("GET", "/associations", Access.CALLER, internal=True)
async def list_associations(call: Call) -> list[Association]:
    """The caller, and the users who have had jobs lately. A job sees only its own account."""
    head = call.context.head
    projects, uses = await head.store.search(accounts.recent_projects, time.time()), await head.query(_recent_uses)
    users = {call.user, *projects, *uses} if call.caller.kind is Kind.USER else {call.user}
    return [Association(user, sorted(projects.get(user, ())), uses.get(user, 0)) for user in sorted(users)]


def _visible(call: Call) -> api.JobFilter:
    is_node_hook = call.caller.kind is Kind.HOOK and call.caller.name != HEAD_HOST
    return api.JobFilter(node=call.caller.name if is_node_hook else None)


def _recent_uses(cluster: Cluster) -> dict[str, float]:
    return {user: fair_share.use(cluster, user) for user in cluster.shares}
