"""The bodies and answers of the routes that the web console brings."""

from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.api import Request


class NewTicket(Request, kw_only=True):
    """`port` is where a personal cluster should serve the console on loopback. By default any free one will do."""

    port: Annotated[int, Meta(ge=0, le=65_535)] = 0


class Ticket(Struct):
    """A secret that signs one browser in at `/sign-in#TICKET`, within a minute."""

    ticket: str
    loopback_port: int | None
    """For a caller on a personal cluster's socket. Any other uses the head's HTTPS address."""


class ServiceInfo(Struct):
    """A file along CCP_SERVICEREGISTRATION_PATH. It has either the `module:object` that it names, or a problem."""

    name: str
    file: str
    service: str
    problem: str
