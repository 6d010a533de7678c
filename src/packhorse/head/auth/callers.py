"""Who is calling: a local user by the socket's peer, and anyone else by a token."""

import asyncio
import grp
import hashlib
import hmac
import os
import pwd
import secrets
import socket
import time
from collections import Counter
from contextlib import suppress
from enum import Enum, auto

from aiohttp import BasicAuth, web
from msgspec import Struct

from packhorse.head import connections
from packhorse.head.auth.revocations import RevocationLog
from packhorse.head.commit_loop import Head
from packhorse.model.errors import LimitReached, NotAllowed, NotFound, Unauthenticated
from packhorse.model.protocol.hooks import HEAD_HOST
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.states import Role, TokenKind
from packhorse.model.templates.template import EVERYONE, GROUP_MARK
from packhorse.model.tokens import TokenParts, pin_of
from packhorse.scheduler.execution import hooks
from packhorse.store import access

MAX_FAILED_LOGINS = 10
FAILED_LOGIN_SECONDS = 60
_LONGEST_TOKEN_SECONDS = 100 * 365 * 86_400  # Any expiry must be a date that can be shown.
_JOB_TOKEN_MARK, _HOOK_TOKEN_MARK, _RUN_TOKEN_MARK = "j", "h", "r"  # No stored id holds these letters.
_BARRED = f"Too many failed logins from this address. Try again in {FAILED_LOGIN_SECONDS} s."
_ADVICE = "`packhorse token create` on the head makes one, and `packhorse login` saves it."


class Kind(Enum):
    NOBODY = auto()
    USER = auto()
    JOB = auto()
    HOOK = auto()
    JOINING_NODE = auto()
    NODE = auto()


class RunGrant(Struct, frozen=True):
    """What the jobs of a diagnostic run may reach, for as long as it lasts."""

    id: int
    generation: str
    account: str
    jobs: frozenset[int]
    main_job: int
    """The one that they may fill with tasks, until it is submitted."""


class Caller(Struct, frozen=True):
    kind: Kind
    name: str = ""
    """An account, or a node."""
    role: Role = Role.USER
    """For a job, the role of its account. That gives it nothing, but a privileged account's job may not submit."""
    job_id: int | None = None
    local: bool = False
    jobs: frozenset[int] = frozenset()
    """For a hook, the jobs on its node, and the one that it runs for."""
    token_id: str = ""
    """For a user who came with a token."""
    run: RunGrant | None = None
    """For a job, the diagnostic run that it is a part of."""

    def sees_node(self, name: str) -> bool:
        return self.kind is not Kind.HOOK or self.name in (HEAD_HOST, name.lower())

    def is_hook_for(self, job_id: int) -> bool:
        return self.kind is Kind.HOOK and (self.name == HEAD_HOST or job_id in self.jobs)


class Callers:
    def __init__(self, head: Head, secret: bytes, authority: str, sole_user: str | None, log: RevocationLog) -> None:
        """A personal cluster has a `sole_user`, and knows no other account."""
        self._head, self._secret, self.authority, self.sole_user = head, secret, authority, sole_user
        self._pin, self._log = pin_of(authority), log
        self._failures: Counter[str | None] = Counter()
        self._failures_since = 0.0
        self._proven: set[str] = set()
        self.runs: dict[int, RunGrant] = {}
        """The diagnostic runs that are under way. The part that drives them keeps this current."""

    async def identify(self, request: web.Request) -> Caller:
        """The first call for a request also waits for that caller's turn."""
        caller = await self._identify(request)
        await connections.admit(caller.name if caller.kind in (Kind.USER, Kind.JOB) else None)
        return caller

    async def _identify(self, request: web.Request) -> Caller:
        peer = request.get_extra_info("socket")
        if peer is not None and peer.family == socket.AF_UNIX and "Authorization" not in request.headers:
            uid = connections.peer_uid(peer)
            if self.sole_user and uid not in (os.getuid(), 0):
                raise NotAllowed(f"A personal cluster serves only its owner, {self.sole_user}.")
            return Caller(Kind.USER, *await self.account(self.sole_user or uid), local=True)
        if "Authorization" not in request.headers:
            raise Unauthenticated(f"This needs a valid token. {_ADVICE}")
        return await self.by_token(_presented(request.headers["Authorization"]), request.remote)

    async def account(self, name: str | int, *, exact: bool = False) -> tuple[str, Role]:
        """The system's name for a uid, a name or `DOMAIN\\name`, and its role.

        A name that was stored must be `exact`, or the token of a deleted `root@lab` would come to be root's.
        """
        if self.sole_user is None:
            # A directory service may be slow.
            return await asyncio.to_thread(_look_up, name, exact, self._head.settings)
        if str(name).rpartition("\\")[2].lower() != self.sole_user.lower():
            raise NotAllowed(f"A personal cluster serves only its owner, {self.sole_user}, and not {name}.")
        return self.sole_user, Role.ADMINISTRATOR

    async def groups_of(self, account: str) -> set[str]:
        return set() if self.sole_user else await asyncio.to_thread(lambda: _groups(_entry(account, exact=True)))

    async def principal(self, name: str) -> str:
        """An account, `@group` or Everyone, as a template's access entries spell it."""
        return await asyncio.to_thread(_principal, name)

    async def issue(self, kind: TokenKind, user: str, seconds: float | None) -> str:
        token, now = TokenParts(secrets.token_hex(6), secrets.token_hex(24), self._pin), time.time()
        expiry = seconds and now + min(seconds, _LONGEST_TOKEN_SECONDS)
        record = access.TokenRecord(token.id, _digest(token.secret), kind, user, now, expiry)
        await self._head.store.write(access.add_token, record)
        return token.text

    async def expire(self, token_id: str, when: float) -> None:
        await asyncio.to_thread(self._log.add, token_id, when)
        await self._head.store.write(access.expire_token, token_id, when)

    async def revoke(self, token_id: str) -> None:
        await asyncio.to_thread(self._log.add, token_id)
        await self._head.store.write(access.revoke_token, token_id)

    def job_token(self, job_id: int, generation: str) -> str:
        """A token that is derived rather than stored, and valid while the head knows the job by this generation."""
        return self._derive(f"{_JOB_TOKEN_MARK}{job_id}", f"{job_id}/{generation}")

    def hook_token(self, run_id: str) -> str:
        """Valid only until the run has ended."""
        return self._derive(_HOOK_TOKEN_MARK + run_id.replace("-", "x"), f"hook/{run_id}")

    def run_token(self, run: RunGrant) -> str:
        """A token without the run's grant, as it is typed after /password:, where any user of the node can see it."""
        return self._derive(f"{_RUN_TOKEN_MARK}{run.id}", f"run/{run.id}/{run.generation}")

    def _derive(self, token_id: str, subject: str) -> str:
        return TokenParts(token_id, hmac.digest(self._secret, subject.encode(), "sha256").hex()[:48], self._pin).text

    async def by_token(self, text: str, address: str | None) -> Caller:
        if time.monotonic() > self._failures_since + FAILED_LOGIN_SECONDS:
            self._failures, self._failures_since = Counter(), time.monotonic()
        # Nodes, jobs and tokens that have worked still get in, or one user could lock out all who share the address.
        digest = _digest(text)
        barred = self._failures[address] >= MAX_FAILED_LOGINS and digest not in self._proven
        try:
            caller = await self._check(TokenParts.parse(text))
        except Unauthenticated:
            self._failures[address] += digest not in self._proven
            if barred:
                raise LimitReached(_BARRED) from None
            raise
        if barred and caller.kind not in (Kind.NODE, Kind.JOB, Kind.HOOK):
            raise LimitReached(_BARRED)
        if len(self._proven) > 100_000:
            self._proven.clear()
        self._proven.add(digest)
        return caller

    async def _check(self, token: TokenParts | None) -> Caller:
        if token and token.id[0] == _JOB_TOKEN_MARK and token.id[1:].isdigit():
            job = self._head.live_job(int(token.id[1:]))
            if job is None or not hmac.compare_digest(token.text, self.job_token(job.id, job.generation)):
                raise Unauthenticated("This job's token is wrong, or has died with the job.")
            grant = next((each for each in self.runs.values() if job.id in each.jobs), None)
            return Caller(Kind.JOB, *await self.account(job.run_as, exact=True), job_id=job.id, run=grant)
        if token and token.id[0] == _RUN_TOKEN_MARK and token.id[1:].isdigit():
            grant = self.runs.get(int(token.id[1:]))
            if grant is None or not hmac.compare_digest(token.text, self.run_token(grant)):
                raise Unauthenticated("This test run's credential is wrong, or has died with the run.")
            return Caller(Kind.JOB, *await self.account(grant.account, exact=True), job_id=grant.main_job)
        if token and token.id[0] == _HOOK_TOKEN_MARK:
            cluster = self._head.scheduler.cluster
            run = cluster.hooks.get(token.id[1:].replace("x", "-"))
            if run is None or not hmac.compare_digest(token.text, self.hook_token(run.id)):
                raise Unauthenticated("This hook's token is wrong, or has died with its run.")
            jobs = filter(None, (run.job_id, *hooks.host_of(cluster, run).allocations))
            return Caller(Kind.HOOK, run.host, jobs=frozenset(jobs))
        stored = token and self._head.store.look_up(access.token, token.id)
        if not token or not stored or not hmac.compare_digest(stored.digest, _digest(token.secret)):
            raise Unauthenticated(f"This needs a valid token, and that one is wrong or was revoked. {_ADVICE}")
        if stored.expire_time and stored.expire_time <= time.time():
            raise Unauthenticated(f"This token has expired. {_ADVICE}")
        if stored.kind is TokenKind.USER:
            return Caller(Kind.USER, *await self.account(stored.user, exact=True), token_id=stored.id)
        return Caller(Kind.NODE if stored.kind is TokenKind.NODE else Kind.JOINING_NODE, stored.user)


def _look_up(name: str | int, exact: bool, settings: Settings) -> tuple[str, Role]:
    entry = _entry(name, exact)
    groups = _groups(entry)
    if entry.pw_uid in (0, os.getuid()) or groups.intersection(settings.administrator_groups):
        return entry.pw_name, Role.ADMINISTRATOR
    if groups.intersection(settings.operator_groups):
        return entry.pw_name, Role.OPERATOR
    if settings.user_groups and groups.isdisjoint(settings.user_groups):
        raise NotAllowed(f"{entry.pw_name} is in none of the cluster's UserGroups.")
    return entry.pw_name, Role.USER


def _groups(entry: pwd.struct_passwd) -> set[str]:
    groups = set()
    for gid in os.getgrouplist(entry.pw_name, entry.pw_gid):
        with suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return groups


def _principal(name: str) -> str:
    if name.lower() in (EVERYONE.lower(), "*"):
        return EVERYONE
    if not name.startswith(GROUP_MARK):
        with suppress(NotFound):
            return _entry(name, exact=False).pw_name
    group = name.removeprefix(GROUP_MARK)
    bare = group.rpartition("\\")[2]
    for spelling in (group, bare, bare.lower()):
        with suppress(KeyError, ValueError):
            return GROUP_MARK + grp.getgrnam(spelling).gr_name
    raise NotFound(f"The head has no account or group {name}.")


def _entry(name: str | int, exact: bool) -> pwd.struct_passwd:
    bare = str(name).rpartition("\\")[2].partition("@")[0]
    spellings = (name,) if exact or isinstance(name, int) else (name, bare, bare.lower())
    for spelling in dict.fromkeys(spellings):
        with suppress(KeyError, ValueError):
            return pwd.getpwnam(spelling) if isinstance(spelling, str) else pwd.getpwuid(spelling)
    raise NotFound(f"The head has no account {name}.")


def basic_credentials(authorization: str) -> BasicAuth | None:
    try:
        return BasicAuth.decode(" ".join(authorization.split()), "utf-8")
    except ValueError:
        return None


def _presented(authorization: str) -> str:
    if basic := basic_credentials(authorization):
        return str(basic.password)  # The token stands in its place.
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
