"""Runs in the virtual machine, and runs the scripts that come through a serial port. The machine has no network."""

import json
import subprocess
import tempfile
import time

with open("/dev/virtio-ports/agent", "r+b", buffering=0) as port:
    while True:
        try:
            request = json.loads(port.readline())
        except ValueError:  # Nobody is connected.
            time.sleep(0.5)
            continue
        with tempfile.TemporaryFile(dir="/run") as output:  # Not a pipe, which a daemon would hold open.
            command = ["timeout", "-k5", str(request["timeout"]), "bash", "-ec", request["script"]]
            code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/root")
            output.seek(0)
            reply = {"id": request["id"], "code": code, "output": output.read().decode(errors="replace")}
        data = b"\n" + json.dumps(reply).encode() + b"\n"
        while data:
            data = data[port.write(data) :]
