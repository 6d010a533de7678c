"""ipyparallel's launchers for Windows HPC Server, unchanged, against our `job`."""

import os
import sys

import ipyparallel
from ipyparallel.cluster.launcher import WindowsHPCControllerLauncher, WindowsHPCEngineSetLauncher
from traitlets.config import Config

from tests.support.cluster import wait_until


def test_the_launchers_start_a_controller_and_engines_and_cancel_them(cluster, monkeypatch):
    cluster.up(cores=3, TaskCancelGracePeriod=1)
    monkeypatch.setattr(os, "environ", cluster.env)
    profile = cluster.work / "profile"
    (profile / "log").mkdir(parents=True)
    config = Config()  # By default the programs' names end in .exe.
    config.IPControllerTask.controller_cmd = [sys.executable, "-m ipyparallel.controller", f"--profile-dir={profile}"]
    config.IPControllerTask.controller_args = ["--ip=127.0.0.1", "--nodb", "--usethreads"]
    config.IPEngineTask.engine_cmd = [sys.executable, "-m ipyparallel.engine", f"--profile-dir={profile}"]
    config.WinHPCTask.environment_variables = {"IPYTHONDIR": str(cluster.work / "ipython")}
    controller, engines = (
        launcher(config=config, work_dir=str(cluster.work), profile_dir=str(profile))
        for launcher in (WindowsHPCControllerLauncher, WindowsHPCEngineSetLauncher)
    )

    assert controller.start(1) == "1"
    wait_until((profile / "security/ipcontroller-engine.json").exists, "the controller")
    assert engines.start(2) == "2"
    with ipyparallel.Client(str(profile / "security/ipcontroller-client.json"), timeout=60) as client:
        wait_until(lambda: len(client.ids) == 2, "the engines")
        assert sorted(client[:].apply_sync(os.getenv, "CCP_TASKID")) == ["1", "2"]

    for job_id, launcher in ((2, engines), (1, controller)):
        assert launcher.stop() == ""  # It would say so if `job cancel` had failed.
        assert cluster.wait(job_id, "Canceled").spec.project == "IPython"
