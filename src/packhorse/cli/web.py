"""`packhorse web`."""

import os
import sys
import webbrowser
from html import escape
from pathlib import Path

import click

from packhorse.cli.head import address_of
from packhorse.cli.options import WholeNumber, connect, scheduler_option
from packhorse.client import endpoints, remote
from packhorse.client.calls import Client
from packhorse.client.home import Home
from packhorse.model.api.web import NewTicket, Ticket
from packhorse.system.files import write_private
from packhorse.system.host_names import host_name


@click.command()
@click.option("--print", "only_print", is_flag=True, help="Print the address rather than open it.")
@click.option("--port", type=WholeNumber(1, 65_535), help="A personal cluster's port on loopback, as for `ssh -L`.")
@scheduler_option
def web(only_print: bool, port: int | None) -> None:
    """Open the web console in a browser, signed in. The address works once, within a minute."""
    client = connect()
    ticket = client.transport.call("POST", "/console-tickets", Ticket, NewTicket(port=port or 0))
    if port and not ticket.loopback_port:
        print("Note: --port has no effect, as this head serves the console on its HTTPS port.", file=sys.stderr)
    origin = f"http://127.0.0.1:{ticket.loopback_port}" if ticket.loopback_port else f"https://{_active_head(client)}"
    address = f"{origin}/sign-in#{ticket.ticket}"
    if only_print or not (_has_browser() and _open(address, on_loopback=bool(ticket.loopback_port))):
        print(address)
    else:
        print(f"Opened {origin}/. If no page appears, `packhorse web --print` gives an address to paste.")


def _active_head(client: Client) -> str:
    heads = endpoints.addresses(address_of(client.endpoint) or host_name())
    return endpoints.show_address(remote.active_head(heads))


def _has_browser() -> bool:
    """Without a display, Python would settle for a text browser, which cannot run the console."""
    return sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


def _open(address: str, *, on_loopback: bool) -> bool:
    """Other users see a browser's arguments. On loopback they could not use the ticket, but over HTTPS they could."""
    if on_loopback:
        return webbrowser.open(address)
    path = Path(Home().root, "console.html")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_private(path, f'<!doctype html><meta http-equiv="refresh" content="0; url={escape(address)}">'.encode())
    return webbrowser.open(path.as_uri())
