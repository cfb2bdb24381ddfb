#!/bin/sh
# Makes the named nodes this node's ZooKeeper ensemble: the survivors, so that they are a majority again, or later
# all five. Fence the others first. Run it on each node that is named, and then restart ZooKeeper there.
set -eu

: "${1:?"usage: regroup.sh NODE..."}"
all=$(dirname "$0")/zoo.cfg
config=$(grep -v '^server\.' "$all")
for node; do
    server=$(grep "^server\.[0-9]*=$node-repl:" "$all") || { echo "$node is not a node of zoo.cfg" >&2; exit 2; }
    config="$config
$server"
done
printf '%s\n' "$config" | grep -q "^server\.$(cat /var/lib/zookeeper/myid)=" ||
    { echo "this node is not among those named" >&2; exit 2; }
printf '%s\n' "$config" >/etc/zookeeper/conf/zoo.cfg
