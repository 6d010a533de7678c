"""/api/v1/service-registrations, for the console's page of services."""

import asyncio

from packhorse.head.api.cluster_routes import get_variables
from packhorse.head.api.routing import Call, route
from packhorse.head.auth.permissions import Access
from packhorse.model import text
from packhorse.model.api.web import ServiceInfo


@route("GET", "/service-registrations", Access.ADMINISTRATOR, internal=True)
async def list_service_registrations(call: Call) -> list[ServiceInfo]:
    """The services that are registered, as the head's machine sees their files."""
    from packhorse.soa import registration

    path = text.unescape((await get_variables(call)).get(registration.PATH_VARIABLE, ""))
    found = []
    for entry in await asyncio.to_thread(registration.listing, path):
        service = entry.registration.service if entry.registration else ""
        found.append(ServiceInfo(*map(text.escape, (entry.name, entry.file, service, entry.problem))))
    return found
