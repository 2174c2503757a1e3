#!/bin/busybox sh
# A guest's first process. It runs the scripts that the test sends to the second serial port.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
set -e

# Container runtimes cannot pivot out of the initial root, so move to a tmpfs.
if [ "$1" != moved ]; then
    /bin/busybox mkdir -p /proc /new /sbin /usr/bin /usr/sbin
    /bin/busybox mount -t proc proc /proc
    /bin/busybox --install -s
    mount -t tmpfs -o size=90%,mode=755 tmpfs /new
    for entry in /*; do
        case $entry in /proc | /new) ;; *) cp -a "$entry" /new ;; esac
    done
    mkdir -p /new/proc /new/sys /new/dev /new/run /new/tmp /new/etc /new/var/lib /new/var/log
    ln -s /run /new/var/run
    mount -t proc proc /new/proc
    exec switch_root /new /init moved
fi

mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/pts /dev/shm
# A kernel of the user's own may lack these.
mount -t devpts devpts /dev/pts || true
mount -t cgroup2 cgroup2 /sys/fs/cgroup || true
mount -t tracefs tracefs /sys/kernel/tracing || true
mount -t securityfs securityfs /sys/kernel/security || true
mount --make-rshared /
ip link set lo up
. /rig/boot

# On aarch64 the console is another kind of port.
[ "$(uname -m)" = aarch64 ] && port=ttyS0 || port=ttyS1

# In: the script's size on a line, then the script.
# Out: its status and the sizes of its two outputs on a line, then those.
serve() {
    exec 3<>/dev/$port
    stty raw -echo 115200 <&3
    echo ready >&3
    set +e
    while read -r size <&3; do
        head -c "$size" <&3 >/rig/script
        # What an earlier script left running keeps the old files.
        rm -f /rig/out /rig/err
        sh -e /rig/script </dev/null >/rig/out 2>/rig/err 3>&-
        set -- $? $(stat -c %s /rig/out /rig/err)
        echo "$@" >&3
        [ "$2" = 0 ] || head -c "$2" /rig/out >&3
        [ "$3" = 0 ] || head -c "$3" /rig/err >&3
    done
}

if [ -x /lib/systemd/systemd ]; then
    serve &
    exec /lib/systemd/systemd
fi
serve
