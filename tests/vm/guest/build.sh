#!/bin/sh
# build.sh SUITE FOLDER PYTHON: leaves a Debian system in FOLDER/root, with Packhorse's libraries, and a kernel beside it.
set -eu
guest=$(dirname "$(realpath "$0")") suite=$1 python=$3
mkdir -p "$2"; cd "$2"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
packages=systemd-sysv,udev,dbus,libpam-systemd,login,kmod,procps,iproute2,python3-venv,busybox,cpio
packages=$packages,nfs-kernel-server,nfs-common,openssh-server,openssh-client
mmdebstrap --mode=root --variant=apt --include="$packages" --skip=cleanup/apt/lists "$suite" root "$mirror"

# The kernel is only unpacked, and its initrd only mounts the disk: far quicker than installing it.
name=$(chroot root apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2; exit}')
version=${name#linux-image-}
cp /etc/resolv.conf /etc/hosts root/etc/
chroot root sh -c "cd /tmp && apt-get -o APT::Sandbox::User=root download $name"
dpkg-deb -x root/tmp/linux-image*.deb kernel
mv kernel/boot/vmlinuz-* vmlinuz
mv "$(find kernel -type d -path '*/lib/modules' -prune)" root/usr/lib/
rm -r kernel root/tmp/linux-image*.deb root/var/lib/apt/lists "root/usr/lib/modules/$version/kernel/sound"
find "root/usr/lib/modules/$version/kernel/drivers" -mindepth 1 -maxdepth 1 \
    ! -name virtio ! -name block ! -name char -exec rm -r {} +
chroot root depmod "$version"
chroot root sh -eus "$version" > initrd <<'END'
mkdir /tmp/i; cd /tmp/i; mkdir dev new
cp -L --parents /usr/bin/busybox $(ldd /usr/bin/busybox | grep -o '/[^ ]*') .
echo '#!/usr/bin/busybox sh' > init; chmod +x init
for m in $(modprobe -S "$1" -aD virtio_pci virtio_blk crc32c_generic ext4 | awk '/^insmod/ && !seen[$2]++ {print $2}')
do cp "$m" .; echo "busybox insmod /${m##*/}" >> init; done
echo 'busybox mount -t devtmpfs dev /dev; busybox mount -t ext4 /dev/vda /new' >> init
echo 'exec busybox switch_root /new /sbin/init' >> init
find . | cpio --quiet -o -H newc; rm -r /tmp/i
END

# Installed from outside, where it takes seconds and not the emulator's minutes.
minor=$(chroot root python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
"$python" -m pip download --quiet --no-deps --only-binary :all: --python-version "$minor" \
    -r "$guest/../../../requirements-demo.txt" -d root/tmp/wheels
chroot root /usr/bin/python3 -m venv /opt/packhorse
chroot root sh -c '/opt/packhorse/bin/pip install --quiet --no-index --no-deps /tmp/wheels/*'
rm -r root/tmp/wheels

echo vm > root/etc/hostname; : > root/etc/resolv.conf
printf '127.0.0.1 localhost\n127.0.1.1 vm\n' > root/etc/hosts
cp "$guest/agent.py" root/usr/local/lib/
cat > root/etc/systemd/system/agent.service <<'END'
[Unit]
After=systemd-user-sessions.service
[Service]
ExecStart=/usr/bin/python3 /usr/local/lib/agent.py
Environment=HOME=/root LANG=C.UTF-8
Restart=always
OOMPolicy=continue
[Install]
WantedBy=multi-user.target
END
chroot root systemctl enable agent
chroot root systemctl disable nfs-server ssh
chroot root systemctl mask serial-getty@ttyS0 getty@tty1 getty-static apt-daily.timer apt-daily-upgrade.timer
touch ready
