"""A site with an active head and a standby, on loopback."""

from contextlib import suppress

from packhorse.client import endpoints, remote
from packhorse.client.calls import Client
from packhorse.client.wire import trust
from tests.support.cluster import reserve_port, wait_until
from tests.support.site import Site

HEADS = "head", "standby"


class TwoHeads(Site):
    def __init__(self, server):
        super().__init__()
        self.server, self.url = server, server.new_database()
        self.places = {"head": self.address, "standby": f"127.0.0.1:{reserve_port()}"}
        self.heads = ",".join(self.places.values())

    def set_up(self):
        self.setup_head("--database", self.url, "--address", self.heads)
        words = "head", "--database", "-", "--listen", self.places["standby"], "--setup-only"
        self.packhorse(*words, env={"PACKHORSE_SYSTEM_DIR": str(self.system_dir("standby"))}, stdin=self.url.encode())
        self.start_head()
        self.token = self.packhorse("token", "create").stdout.strip()
        self.start("standby")
        self.address = self.heads
        self.start_node("node1", cores=4)

    def start(self, name):
        self.start_standby(name)

    def remote(self):
        return Client(remote.endpoint_for(endpoints.addresses(self.heads), self.token))

    def active(self):
        address = endpoints.show_address(self.remote().endpoint.active()[0])
        return next(name for name in HEADS if self.places[name] == address)

    def term(self, name):
        with suppress(OSError):
            return trust.probe(endpoints.remote_address(self.places[name])).term

    def settle(self):
        """Until one head is active, and the other is ready to take over."""

        def stands_by(name):
            return self.daemons[name].poll() is None and self.log(name).endswith("another head is in charge\n")

        wait_until(lambda: any(map(stands_by, HEADS)), "a standby")
        return self.active()
