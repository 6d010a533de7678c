"""SlurmSpawner with its own template, but with no hub and no sudo. One server is stopped, and one dies."""

import asyncio
import getpass
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

from batchspawner import SlurmSpawner
from jupyterhub.objects import Hub, Server


async def start(name):
    user = SimpleNamespace(name=getpass.getuser(), url="/user/me/", escaped_name="me", id=1)
    spawner = SlurmSpawner(user=user, hub=Hub(ip="127.0.0.1"), db=Mock(), exec_prefix="", req_homedir=os.getcwd())
    spawner.req_runtime, spawner.req_memory, spawner.req_nprocs = "5", "1G", "2"
    spawner.server, spawner.mock_port = Server(ip="127.0.0.1"), 8888
    spawner.env_keep = ["PATH", "PACKHORSE_HOME", "PACKHORSE_SYSTEM_DIR"]
    spawner.batchspawner_singleuser_cmd = "sh"
    spawner.cmd = [f"-c 'echo $JUPYTERHUB_USER > {name}; until [ -e {name}.end ]; do sleep 0.1; done; exit 3'"]
    host, _ = await spawner.start()
    while not Path(name).exists():
        await asyncio.sleep(0.1)
    return spawner, host


async def main():
    (stopped, host), (dies, _) = await start("stopped"), await start("dies")
    running = [await stopped.poll(), await dies.poll()]
    await stopped.stop()
    Path("dies.end").touch()
    while (ended := [await stopped.poll(), await dies.poll()]).count(None):
        await asyncio.sleep(0.3)
    Path("report.json").write_text(json.dumps({"host": host, "running": running, "ended": ended}))


asyncio.run(main())
