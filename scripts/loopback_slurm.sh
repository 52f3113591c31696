#!/usr/bin/env bash
# Starts a one-node Slurm cluster and runs a command against it: scripts/loopback_slurm.sh COMMAND...
# It needs root, and Debian's slurm-wlm, munge and iproute2. A network namespace with only a loopback
# interface isolates the daemons and the jobs. A PID namespace ends all their processes when the command exits.
set -euo pipefail
export PATH="$PATH:/usr/sbin"
for program in slurmctld slurmd munged ip unshare; do
  command -v $program >/dev/null || { echo "$program was not found. Install slurm-wlm, munge and iproute2." >&2; exit 1; }
done
[ "$(id -u)" = 0 ] || { echo "slurmd needs root." >&2; exit 1; }
# Run this script again as PID 1 of the new namespaces.
if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --mount-proc --kill-child bash "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with only 127.0.0.1, glibc's AI_ADDRCONFIG resolves no IPv4 name
state_directory=$(mktemp -d)
trap 'rm -rf "$state_directory"' EXIT
chmod 755 "$state_directory"
export LOOPBACK_SLURM=1 SLURM_CONF="$state_directory/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state_directory/munge,cred_expire=5 # a requeued job waits for its credential to expire
StateSaveLocation=$state_directory/controller
SlurmdSpoolDir=$state_directory/node
SlurmctldPidFile=$state_directory/controller.pid
SlurmdPidFile=$state_directory/node.pid
SlurmctldLogFile=$state_directory/controller.log
SlurmdLogFile=$state_directory/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
NodeName=localhost CPUs=2 RealMemory=4096
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
CONF

(umask 077 && head -c 128 /dev/urandom >"$state_directory/key")
munged --socket="$state_directory/munge" --key-file="$state_directory/key" --pid-file="$state_directory/munge.pid" \
  --log-file="$state_directory/munge.log" --seed-file="$state_directory/seed"
slurmctld
slurmd
# Wait up to 30 seconds for the node to become idle.
for _ in $(seq 30); do
  if sinfo --noheader --format=%T | grep -qx idle; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$state_directory"/*.log >&2
exit 1
