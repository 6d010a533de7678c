"""These tests boot a machine for each Debian release that PACKHORSE_TEST_VM names, and are left out without it."""

import os

import pytest

from tests.vm.machine import Machine

SUITES = os.environ.get("PACKHORSE_TEST_VM", "").split()
collect_ignore_glob = ["guest"] if SUITES else ["*"]

SITE = """
printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' > /etc/nfs.conf
mkdir -p /srv/home /nfs
echo '/srv/home 127.0.0.1(rw,async,no_subtree_check,no_root_squash,fsid=0)' > /etc/exports
echo '127.0.0.1:/ /nfs nfs4 hard,x-systemd.requires=nfs-server.service 0 0' >> /etc/fstab
systemctl daemon-reload
systemctl start nfs.mount
useradd --create-home --shell /bin/bash --base-dir /nfs ann
useradd --create-home --shell /bin/bash bob
echo 'c /dev/nvidia0 666 - - - 195:0' > /etc/tmpfiles.d/gpus.conf
echo 'c /dev/nvidia1 666 - - - 195:1' >> /etc/tmpfiles.d/gpus.conf
systemd-tmpfiles --create gpus.conf
"""
"""Ann's home is on NFS, and Bob's is not. The GPUs are device files with no driver behind them."""

CLUSTER = """
ln -s /opt/packhorse/bin/{packhorse,job,cluscfg,clusrun} /usr/local/bin
packhorse head --setup-only > join
packhorse unit head > /etc/systemd/system/packhorse-head.service
systemctl enable --now packhorse-head
test -S /var/lib/packhorse/head.sock
eval "$(cat join) --group 'GPGPU Nodes' --gpus 2 --cores 2 --setup-only"
packhorse unit node > /etc/systemd/system/packhorse-node.service
systemctl enable --now packhorse-node
"""
"""As in docs/cluster.md. The socket shows that systemctl has waited for the head."""


@pytest.fixture(scope="session", params=SUITES)
def vm(request):
    machine = Machine(request.param)
    try:
        machine.build()
        machine.start()
        machine.sh(SITE)
        machine.sh(CLUSTER, timeout=900)
        machine.until("journalctl -u packhorse-node | grep -q 'connected to the head'")
        yield machine
    finally:
        machine.stop()
