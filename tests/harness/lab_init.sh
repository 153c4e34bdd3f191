#!/bin/bash
# The init of the lab: prepares a host for a node, then runs the commands it is sent.
set -eu
export PATH=/usr/sbin:/usr/bin HOME=/run

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /tmp

modprobe --dirname /lab --all virtio_blk virtio_net ext4 fuse tun kvm_amd
# Debian 12's own kernel has none.
modprobe --dirname /lab --quiet ublk_drv || true
modprobe --dirname /lab --all veth nf_tables nf_conntrack nf_conntrack_netlink \
    nft_ct nft_chain_nat nft_nat nft_masq nft_fib_ipv4 nft_reject_ipv4 nft_limit nft_connlimit
mount -t ext4 /dev/vda /data

# The address that QEMU's user network forwards a port to.
ip link set lo up
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up

# A request is a line of base64. A reply is a line with the exit status and the output in base64.
exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3
while read -r request <&3; do
    status=0
    bash -ec "$(base64 -d <<<"$request")" </dev/null >/run/output 2>&1 3>&- || status=$?
    echo "$status $(base64 -w0 /run/output)" >&3
done
