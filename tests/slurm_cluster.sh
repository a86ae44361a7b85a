#!/usr/bin/env bash
# A two-node Slurm cluster on this machine, in network, mount and process namespaces of its own. Needs root.
#
#   slurm_cluster.sh start FOLDER              slurm_cluster.sh kill-node FOLDER n2
#   slurm_cluster.sh run FOLDER COMMAND...     slurm_cluster.sh start-node FOLDER n2
#   slurm_cluster.sh stop FOLDER
set -euo pipefail
action=$1 folder=$(realpath "$2") script=$(realpath "$0")
shift 2
export SLURM_CONF=$folder/slurm.conf PATH=$PATH:/usr/sbin:/sbin

first_process() { pgrep --parent "$(cat "$folder/unshare.pid")"; }

# Each node has a host name of its own, by which torchrun tells whether it hosts the rendezvous.
start_node() { "${@:2}" unshare --uts sh -c "hostname $1 && slurmd -N $1"; }

configure() {
  mkdir -p "$folder"/{state,n1,n2}
  head -c 64 /dev/urandom >"$folder/munge.key"
  chmod 600 "$folder/munge.key"
  printf '127.0.0.1 localhost\n10.213.0.1 n1 %s\n10.213.0.2 n2\n' "$(hostname)" >"$folder/hosts"
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(10.213.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout=15
KillWait=5
ReturnToService=2
NodeName=n1 NodeHostname=n1 NodeAddr=10.213.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=n2 NodeAddr=10.213.0.2 Port=17002 CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
END
}

case $action in
start)
  configure
  setsid unshare --net --pid --fork --mount-proc --kill-child "$script" serve "$folder" >"$folder/cluster.log" 2>&1 &
  echo $! >"$folder/unshare.pid"
  for _ in $(seq 120); do
    sleep 0.5
    [ -e "$folder/up" ] && [ "$("$script" run "$folder" sinfo -h -t idle -o %D)" = 2 ] && exit
    kill -0 $! 2>/dev/null || break
  done
  cat "$folder"/*.log >&2
  "$script" stop "$folder"
  exit 1
  ;;
serve)
  ip link set lo up
  ip link add cluster type dummy 2>/dev/null || ip link add cluster type veth
  ip address add 10.213.0.1/24 dev cluster
  ip address add 10.213.0.2/24 dev cluster
  ip link set cluster up
  mount --bind "$folder/hosts" /etc/hosts
  munged --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" --pid-file "$folder/munge.pid" \
    --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"
  slurmctld
  start_node n1
  start_node n2
  touch "$folder/up"
  while sleep 3600; do :; done # the shell is process 1, and reaps orphans
  ;;
run)
  exec nsenter --target "$(first_process)" --net unshare --mount \
    sh -c 'mount --bind "$0/hosts" /etc/hosts && exec "$@"' "$folder" "$@"
  ;;
kill-node) nsenter --target "$(first_process)" --pid kill -9 "$(cat "$folder/$1.pid")" ;;
start-node) start_node "$1" nsenter --target "$(first_process)" --net --mount --pid ;;
stop) kill -9 "$(cat "$folder/unshare.pid")" 2>/dev/null || true ;;
*) echo "unknown action: $action" >&2 && exit 2 ;;
esac
