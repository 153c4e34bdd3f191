#!/bin/sh
# Runs inside the new root filesystem of `base`, and gives it what E2B's clients assume.
set -eu

# Under `set -e` it would replace the exit status of a login shell that a command starts itself.
rm -f /etc/skel/.bash_logout
useradd --create-home --user-group --groups sudo --shell /bin/bash user
# Without `!fqdn`, sudo asks DNS for the host's name on every call.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
mkdir /code
chmod -R a+rwX /code /usr/local

# mmdebstrap copied these from the host, or wrote them for the host's network.
echo sandbox >/etc/hostname
printf '127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts
rm -f /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
: >/etc/resolv.conf
: >/etc/apt/apt.conf.d/99mmdebstrap
