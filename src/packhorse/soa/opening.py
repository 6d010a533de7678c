"""Plans a service session: what its hosts run, and where its broker listens."""

import os
import secrets
import sys
from contextlib import suppress
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import asdict, replace

from packhorse.client import caller, discovery
from packhorse.client.calls import Client
from packhorse.model.errors import NotAllowed
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import TaskType
from packhorse.soa import network, registration
from packhorse.soa.link import Link
from packhorse.soa.messages import HASH_SEED_VARIABLE, Credentials, Functions, Plan, Ticket
from packhorse.soa.registration import PATH_VARIABLE, Policy, Registration

EXCLUSION_SECONDS = 30
"""Ample time for a broker to have a node excluded, once that is due."""


def open_service(name: str, job: JobSpec, scheduler: str | None, token: str | None) -> Link:
    client = Client(discovery.find(scheduler, token))
    if PATH_VARIABLE in os.environ and PATH_VARIABLE not in job.env:
        job = replace(job, env=job.env | {PATH_VARIABLE: ";".join(registration.folders(os.environ[PATH_VARIABLE]))})
    found = registration.find(name, _variable(PATH_VARIABLE, job, client))
    return Link(client, _plan(client, name, found, job, scheduler, token), finish_at_exit=False)


def open_functions(
    python: str, calls_per_host: int | None, job: JobSpec, scheduler: str | None, token: str | None
) -> Link:
    client = Client(discovery.find(scheduler, token))
    inheriting = caller.inherited(job, os.environ)
    job = inheriting if job.umask == JobSpec().umask else replace(inheriting, umask=job.umask)
    # Forked workers agree on the hash of a string, and programs share work out by it.
    seeded = {} if job.env.get(HASH_SEED_VARIABLE) else {HASH_SEED_VARIABLE: str(1 + secrets.randbits(31))}
    functions = Functions("{}.{}".format(*sys.version_info), calls_per_host, bool(seeded))
    python = registration.anchored(os.fspath(python), os.getcwd())
    unregistered = Registration(service="", python=python, environment_variables=seeded)
    return Link(client, _plan(client, functions, unregistered, job, scheduler, token), finish_at_exit=True)


def _plan(
    client: Client,
    service: str | Functions,
    found: Registration,
    job: JobSpec,
    scheduler: str | None,
    token: str | None,
) -> Plan:
    name = service if isinstance(service, str) else "Executor"
    address = network.choose(_variable(network.PREFIX_VARIABLE, job, client), client.endpoint)
    variables: dict[str, str | None] = {"CCP_TASK_NOTIFY": "CTRL_BREAK"}
    if isinstance(service, str):
        variables["PYTHONUNBUFFERED"] = "1"
    search_path = os.environ.get("PYTHONPATH")
    if search_path and not found.python and job.env.get("PYTHONPATH", search_path) == search_path:
        # Our own Python may need it to find Packhorse, and a host starts in another folder.
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    optimized = ["-O"] * sys.flags.optimize if isinstance(service, Functions) else []
    host = TaskSpec(
        [found.python or sys.executable, *optimized, "-P", "-m", "packhorse.soa.host"],
        name="host",
        type=TaskType.SERVICE,
        env={**variables, **found.environment_variables},
        workdir="" if sys.platform == "win32" else "/",  # An account may have no home, and a host moves on by itself.
    )
    return Plan(
        scheduler=scheduler,
        token=token,
        job=replace(job, name=job.name or name, custom_properties={"Service": name, **job.custom_properties}),
        task=host,
        ticket=Ticket(
            address=address,
            credentials=new_credentials(),
            patience=found.endpoint_not_found_retry_period + EXCLUSION_SECONDS,
            folder=caller.current_folder(),
            service=service,
        ),
        policy=Policy(**{field: getattr(found, field) for field in asdict(Policy())}),
    )


def new_credentials() -> Credentials:
    """The certificate is valid at any date, since it ends with its session and a node's clock may be wrong."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Packhorse session")])
    validity = datetime(1970, 1, 1), datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    pem = serialization.Encoding.PEM
    return Credentials(
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )


def _variable(name: str, job: JobSpec, client: Client) -> str:
    """The job's value, else ours, else the cluster's."""
    if name in job.env or name in os.environ:
        return job.env.get(name, os.environ.get(name)) or ""
    with suppress(NotAllowed):  # A task may not ask, but it has been given the cluster's variables already.
        return client.variables().get(name, "")
    client.nodes()  # If it was the caller who was refused, this says so.
    return ""
