#!/usr/bin/env bash
# Make DIR/{disk,kernel,initrd}: a Debian 13 machine with Docker's engine, for test_compose_up.py.
# Needs Debian on x86-64, root and debootstrap. A machine that is already there is left alone.
#
#   DEBIAN_MIRROR   where debootstrap gets the system, if not from its default
set -euo pipefail
umask 022

[[ $# == 1 ]] || { echo "usage: $0 DIR" >&2; exit 2; }
dir=$(realpath -m "$1")

if ! command -v qemu-system-x86_64 >/dev/null; then
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends qemu-system-x86
fi
[[ -f $dir/disk ]] && exit

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

machine=linux-image-cloud-amd64,systemd-sysv,udev,qemu-guest-agent,curl,openssl
engine=docker.io,docker-cli,docker-compose,docker-buildx
stand_ins=haproxy,busybox
debootstrap --variant=minbase --include="$machine,$engine,$stand_ins" trixie "$root" \
    ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
rm "$root"/var/cache/apt/archives/*.deb
ln -s /dev/null "$root/etc/systemd/system/haproxy.service"
# The engine's DNS would pass the names that it does not know to the host's servers.
: >"$root/etc/resolv.conf"

mkdir -p "$dir"
cp "$root"/boot/vmlinuz-* "$dir/kernel"
cp "$root"/boot/initrd.img-* "$dir/initrd"
mke2fs -qF -t ext4 -d "$root" "$dir/disk.partial" 8G
mv "$dir/disk.partial" "$dir/disk"
