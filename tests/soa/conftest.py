import os
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import RealCluster, wait_until


class Services(RealCluster):
    """A personal cluster that this process's own sessions use, with the service `toy` to register."""

    def register(self, name="toy", target="toy_service:Toy", **settings):
        (folder,) = self.home.glob("*/ServiceRegistration")
        shutil.copy(Path(__file__).with_name("toy_service.py"), folder)
        lines = [f"{key} = {value!r}" for key, value in {"Service": target, **settings}.items()]
        (folder / f"{name}.toml").write_text("\n".join(lines))

    def brokers(self, client_pid=None):
        children = {child.pid for child in psutil.Process(client_pid).children()}
        found = (each for each in psutil.process_iter(["cmdline"]) if each.pid in children)
        return [each for each in found if "packhorse.soa.broker" in (each.info["cmdline"] or ())]

    def broker(self, client_pid=None):
        (broker,) = self.brokers(client_pid)
        return broker

    def await_files(self, pattern, count=1):
        wait_until(lambda: len(list(self.work.glob(pattern))) >= count, pattern)
        return sorted(self.work.glob(pattern))


@pytest.fixture(scope="module")
def _services(tmp_path_factory):
    real = Services(tmp_path_factory.mktemp("services"))
    real.up(nodes=2, cores=1).register()
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - real.env.keys():
            patch.delenv(name)
        for name, value in real.env.items():
            patch.setenv(name, value)
        yield real
    real.close()
    assert not real.brokers()


@pytest.fixture
def services(_services, tmp_path, monkeypatch, capfd):
    _services.work = tmp_path
    monkeypatch.chdir(tmp_path)
    yield _services
    assert "Traceback" not in capfd.readouterr().err
