#!/bin/bash
# Makes a Slurm cluster of one node, with gcd set up as the manual says, and keeps it until its
# input ends. Run it only under unshare, as test_slurm.py does: it mounts over /etc, /tmp and /var.
set -euo pipefail
[ $$ = 1 ] || { echo "this is not a namespace of its own" >&2; exit 2; }
programs=$1 nvrtc=$2 logs=$3
umask 022

mount -t tmpfs -o mode=755 none /run
mkdir /run/{logs,munge,nvrtc,slurm}
cp -a /etc /run/etc
mount --bind /run/etc /etc
mount --bind "$logs" /run/logs
for place in /usr/local/bin /var/{cache,lib,log,spool}; do
    mount -t tmpfs -o mode=755 none "$place"
done
mkdir -m 1777 /run/work
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name on a host that has only 127.0.0.1

cp "$programs"/* /usr/local/bin
mount --bind "$nvrtc" /run/nvrtc
echo GCD_NVRTC_DIR=/run/nvrtc >/etc/default/gcdd
systemd-sysusers "$PWD/deploy/systemd/gcd.conf" - <<END
u ann -
u ben -
u stranger -
m ann gcd
m ben gcd
END
install -D -t /etc/slurm/gcd deploy/slurm/*

cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost
ProctrackType=proctrack/linuxproc
SlurmctldLogFile=/run/logs/slurmctld.log
SlurmdLogFile=/run/logs/slurmd.log
SlurmdSpoolDir=/run/slurm
NodeName=localhost
PartitionName=all Nodes=ALL Default=YES
END
grep -E '^(Task)?Prolog=' docs/operations.md >>/etc/slurm/slurm.conf

# Last, since the checkout may be in one of these. A job's own daemon keeps its files here.
for place in /tmp /var/tmp; do
    mount -t tmpfs none "$place"
done
mungekey --create --keyfile /run/munge/key
munged --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld
slurmd
echo ready
read -r || true
