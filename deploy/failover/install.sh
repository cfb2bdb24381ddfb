#!/bin/sh
# Writes one node's configuration where Debian's packages read it. It starts nothing.
set -eu

node=${1:?"usage: install.sh site1a|site1b|site2a|site2b|remote"}
: "${SUPERUSER_PASSWORD:?}" "${REPLICATION_PASSWORD:?}" "${PATRONI_API_PASSWORD:?}"
recipe=$(dirname "$0")
id=$(sed -n "s/^server\.\([0-9]*\)=$node-repl:.*/\1/p" "$recipe/zoo.cfg")
: "${id:?"$node is not a node of zoo.cfg"}"

install -m 644 "$recipe/haproxy.cfg" /etc/haproxy/haproxy.cfg
install -m 644 "$recipe/zoo.cfg" /etc/zookeeper/conf/zoo.cfg
install -d -o zookeeper -g zookeeper /var/lib/zookeeper
echo "$id" >/var/lib/zookeeper/myid

# Patroni merges the files of a folder in the order of their names. Debian's service fixes the folder's.
config=/etc/patroni/config.yml
install -d -m 750 -g postgres $config
install -m 644 "$recipe/patroni.yml" $config/1-cluster.yml

quoted() { printf "'%s'" "$(printf %s "$1" | sed "s/'/''/g")"; }
[ "$node" = remote ] && far=true || far=false
install -m 640 -g postgres /dev/null $config/2-node.yml
cat >$config/2-node.yml <<END
name: $node
tags: {nofailover: $far, nosync: $far}
restapi:
  connect_address: $node-repl:8008
  authentication: {username: patroni, password: $(quoted "$PATRONI_API_PASSWORD")}
postgresql:
  bin_dir: $(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
  listen: 127.0.0.1,$node-app,$node-repl:5432
  connect_address: $node-repl:5432
  authentication:
    superuser: {username: postgres, password: $(quoted "$SUPERUSER_PASSWORD")}
    replication: {username: replicator, password: $(quoted "$REPLICATION_PASSWORD")}
END
