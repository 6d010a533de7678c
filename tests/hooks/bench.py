"""One test's use of a cluster that a module shares: its scripts, its settings, and what its hooks saw."""

import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model.api import JobFilter, JobStop
from packhorse.model.errors import WrongState
from packhorse.model.spec.states import JobState, NodeState
from tests.hpcpack.helpers import write_script
from tests.support.cluster import until_file, wait_until
from tests.support.site import Site

EXAMPLES = Path(__file__).parents[2] / "examples/hooks"
_LIVE = JobFilter(state=[JobState.QUEUED, JobState.RUNNING, JobState.CANCELING, JobState.FINISHING])

# The copy from /proc is the environment as it was given, without what the shell adds.
_TRACER = """seen=$(/bin/mktemp {work}/seen-XXXXXXXX)
/bin/cat /proc/$$/environ > "$seen"
echo "{name}|$(/usr/bin/id -un)|$(pwd -P)|$*|$seen" >> {work}/trace"""


class Traced(NamedTuple):
    name: str
    user: str
    folder: str
    arguments: str
    env: dict[str, str]

    @property
    def node(self):
        return self.env.get("SLURMD_NODENAME") or self.env.get("PACKHORSE_NODE")


class Bench:
    def __init__(self, cluster, user=None):
        """Jobs are submitted by `user`, on a Site."""
        self.cluster, self.user = cluster, user
        self.work = cluster.work = Path(tempfile.mkdtemp(dir=cluster.home.parent))
        self.work.chmod(0o777)
        self.forget_trace()
        personal = LocalEndpoint(Home(str(cluster.home)))
        self.client = cluster.client() if isinstance(cluster, Site) else Client(personal)
        self._defaults, self._changed = self.client.parameters(), set()

    def set(self, **parameters):
        self._changed.update(parameters)
        return self.client.set_parameters({name: str(value) for name, value in parameters.items()}).notes

    def script(self, name, body):
        """A script that runs in the test's folder."""
        return write_script(self.work / name, f"cd {self.work}\n{body}")

    def gated(self, name, before="", after=""):
        """A script that touches NAME.began, and then waits for `open_gate`."""
        return self.script(name, f"{before}\ntouch {name}.began\n{until_file(f'{name}.gate')}\n{after}")

    def open_gate(self, name):
        (self.work / f"{name}.gate").touch()

    def wait_for(self, name):
        wait_until((self.work / name).exists, name)

    def tracer(self, name, then=""):
        return write_script(self.work / name, f"{_TRACER.format(work=self.work, name=Path(name).name)}\n{then}")

    def trace_hooks(self, *names):
        self.set(**{name: self.tracer(name) for name in names})

    def trace(self):
        rows = (line.split("|") for line in self.cluster.lines("trace"))
        return [Traced(*row[:4], _variables(Path(row[4]))) for row in rows]

    def order(self, node=None):
        return [each.name for each in self.trace() if node in (None, each.node)]

    def forget_trace(self):
        (self.work / "trace").write_text("")
        (self.work / "trace").chmod(0o666)

    def packhorse(self, *words, **options):
        return self.cluster.packhorse(*words, **({"user": self.user} if self.user else {}) | options)

    def sbatch(self, line, *words, **options):
        return int(self.packhorse("sbatch", "--parsable", *words, "--wrap", line, **options).stdout)

    def submit(self, *words, **options):
        done = self.packhorse("job", "submit", f"/workdir:{self.work}", *words, **options)
        return int(done.stdout.split()[-1].rstrip("."))

    def wait(self, job, state="Finished"):
        info = self.client.wait(job, 40)
        assert info.state == state, (info, self.history(job))
        return info

    def cancel(self, job, force=False):
        self.client.stop_job(job, "cancel", JobStop(force=force))

    def output(self, job):
        """The lines that a batch job wrote, once it is Finished."""
        self.wait(job)
        return self.cluster.lines(f"slurm-{job}.out")

    def history(self, job):
        return "\n".join(entry.text for entry in self.client.history(job))

    def reasons(self):
        """Why each drained node is."""
        return {node.name: node.reason for node in self.client.nodes() if node.reason}

    def close(self):
        """Leave the cluster as the test found it."""
        with closing(self.client) as client:
            client.set_parameters({name: self._defaults[name] for name in self._changed})
            for path in self.work.glob("*.began"):
                self.open_gate(path.stem)
            for job in list(client.jobs(_LIVE)):
                with suppress(WrongState):  # It has just ended.
                    self.cancel(job.id, force=True)
                assert client.wait(job.id, 40).state.ended
            for reservation in client.reservations():
                client.delete_reservation(reservation.name)
            for node in client.nodes():
                if node.state is not NodeState.ONLINE:
                    client.bring_online(node.name)


def install_plugin(folder, name, module, source):
    """What pip would leave in site-packages."""
    record = folder / f"{module}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[packhorse.plugins]\n{name} = {module}\n")
    (folder / f"{module}.py").write_text(source)


def _variables(path):
    return dict(entry.split("=", 1) for entry in os.fsdecode(path.read_bytes()).split("\0") if entry)
