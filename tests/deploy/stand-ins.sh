#!/usr/bin/env bash
# Runs in the guest, which cannot pull: make images from Debian's programs, under the names that
# compose.yaml uses and with the users and commands of the real ones.
set -euo pipefail
umask 022

# image NAME PROGRAM DOCKERFILE-LINE...
image() {
    local name=$1 program=$2 root changes=()
    shift 2
    for line; do changes+=(--change "$line"); done
    root=$(mktemp -d)
    chmod 755 "$root"
    install -Dt "$root/bin" /bin/busybox "$program"
    for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
    for library in $(ldd "$root"/bin/{busybox,"${program##*/}"} | grep -o '/lib\S* (' | tr -d '(' | sort -u); do
        install -D "$library" "$root$library"
    done
    install -d -o 65534 "$root/prometheus"
    tar -cC "$root" . | docker import "${changes[@]}" - "$name"
}

image "$(grep -om1 'haproxy:[0-9]\S*' deploy/compose.yaml)" /usr/sbin/haproxy 'USER 99:99' \
    'STOPSIGNAL SIGUSR1' 'CMD ["haproxy", "-W", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]'
image "$(grep -om1 'prom/\S*' deploy/compose.yaml)" "$PWD/prometheus" 'USER 65534:65534' \
    'CMD ["prometheus", "--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]'
