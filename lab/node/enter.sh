#!/usr/bin/env bash
# Runs containerd and a kubelet from the current folder, as root, and shut off from this machine:
# in mount, network, PID, UTS and cgroup namespaces of their own.
# usage: enter.sh PROGRAMS NAME API_PORT. It ends when its standard input does.
set -euo pipefail
export PATH=$1:/usr/sbin:/usr/bin:/sbin:/bin
name=$2 port=$3 group=$(basename "$PWD")

hierarchies() { awk '$3 ~ /^cgroup2?$/ {print $2, $3, $4}' /proc/self/mounts; }

# The folder of this process's cgroup in a hierarchy.
own_cgroup() {
  local controllers path
  while IFS=: read -r _ controllers path; do
    if [[ $2 == cgroup2 && -z $controllers || $2 == cgroup && ,$3, == *,$controllers,* ]]; then
      [ -d "$1$path" ] && echo "$1$path" || echo "$1"
    fi
  done </proc/self/cgroup
}

outside() {
  local folder parent groups=()
  while read -r folder kind options; do
    parent=$(own_cgroup "$folder" "$kind" "$options")
    # Version 2 gives no controller to the children of a group that has processes.
    [ "$kind" = cgroup ] || parent=$folder
    mkdir "$parent/$group"
    groups+=("$parent/$group")
    for file in cpuset.cpus cpuset.mems; do
      [ "$kind" = cgroup2 ] || [ ! -e "$parent/$file" ] || cat "$parent/$file" >"$parent/$group/$file"
    done
  done < <(hierarchies)
  (
    for folder in "${groups[@]}"; do echo $BASHPID >"$folder/cgroup.procs"; done
    INSIDE=1 exec unshare --mount --net --pid --uts --ipc --cgroup --kill-child --mount-proc "$0" "$@"
  ) || true
  find "${groups[@]}" -depth -type d -delete
  rm -rf containerd kubelet
}

isolate() {
  local mounts setting node
  mounts=$(hierarchies)
  umount --recursive --lazy /sys/fs/cgroup
  mount -t tmpfs none /sys/fs/cgroup
  while read -r folder kind options; do
    mkdir -p "$folder"
    # A hierarchy's other options are the whole machine's, and stay as they are.
    mount -t "$kind" -o "$options" none "$folder"
  done <<<"$mounts"
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir /sys/fs/cgroup/init && echo $$ >/sys/fs/cgroup/init/cgroup.procs
    sed 's/\w\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
  fi

  # The kubelet rewrites these, and no namespace covers them.
  mount -t tmpfs none /run
  mount --bind -o ro /proc/sys /proc/sys
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} \
    kernel/keys/root_max{keys,bytes}; do
    cat /proc/sys/$setting >/run/"${setting//\//.}"
    mount --bind /run/"${setting//\//.}" /proc/sys/$setting
  done

  # The built host's VFIO nodes are copies of /dev/null.
  mkdir /run/dev && cp -a /dev/{null,zero,random,urandom,fd} /run/dev/
  mount -t tmpfs none /dev && cp -a /run/dev/. /dev/ && touch /dev/kmsg
  while read -r node; do mkdir -p "$(dirname "$node")" && mknod -m 666 "$node" c 1 3; done <nodes

  mount -t tmpfs none /var/log
  mount -t tmpfs none /var/lib
  mkdir /var/lib/kubelet && mount --bind kubelet /var/lib/kubelet
  mount --make-rshared /
  hostname "$name"
  ip link set lo up
}

inside() {
  isolate
  socat "TCP-LISTEN:$port,bind=127.0.0.1,fork,reuseaddr" UNIX-CONNECT:api.sock &
  containerd --config containerd.toml &
  until ctr --connect-timeout 1s version >/dev/null 2>&1; do sleep 0.1; done
  ctr --namespace k8s.io images import --snapshotter native image.tar
  # Each line of input restarts the kubelet. After "halt", the containers end too, and the kubelet
  # waits for one more line.
  while
    kubelet --config kubelet.json --kubeconfig kubeconfig --hostname-override "$name" \
      --cert-dir /run/certificates &
    read -r
  do
    kill -KILL $! && wait $! || true
    if [ "$REPLY" = halt ]; then
      for task in $(ctr --namespace k8s.io tasks list --quiet); do
        ctr --namespace k8s.io tasks kill --signal KILL "$task" || true
      done
      while [ -n "$(ctr --namespace k8s.io tasks list --quiet)" ]; do sleep 0.1; done
      touch halted
      read -r || break
    fi
  done
}

if [ -n "${INSIDE:-}" ]; then inside; else outside "$@"; fi
