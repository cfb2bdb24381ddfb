#!/bin/sh
# Makes the remote node the primary, alone, and gives up the commits that it never received. Run it after regroup.sh.
#
# COMMAND runs once the node takes writes, and applications are let in only if it succeeds. It is there for
# `evenkeel id skip`, and reaches the database at 127.0.0.1:5432. After a failure, run the script again.
set -eu

: "${1:?"usage: promote-remote.sh COMMAND..."}"
config=/etc/patroni/config.yml
grep -qx 'name: remote' $config/2-node.yml || { echo "this is not the remote node" >&2; exit 2; }
[ "$(grep -c '^server\.' /etc/zookeeper/conf/zoo.cfg)" = 1 ] ||
    { echo "first fence the other nodes, run 'regroup.sh remote' and restart ZooKeeper" >&2; exit 2; }

query() { (cd / && runuser -u postgres -- psql -XAtc "$1"); }
# Left to itself, patronictl would first wait for each of the lost ZooKeeper nodes.
control() { patronictl -c $config -d zookeeper://remote-repl:2181 "$@"; }
holds() { [ "$(query "SELECT $1")" = t ]; }
patiently() {
    for _ in $(seq 240); do
        if "$@"; then return; fi
        sleep 0.5
    done
    echo "gave up waiting for: $*" >&2
    exit 1
}
override() {
    install -m 644 /dev/null $config/3-promoted.yml
    printf '%s\n' "$@" >$config/3-promoted.yml
    patiently control reload --force "$(sed -n 's/^scope: //p' $config/1-cluster.yml)" remote
}
electable='tags: {nofailover: false, nosync: false}'
open="EXISTS (SELECT FROM pg_hba_file_rules WHERE address <> '127.0.0.1')"

override "$electable" \
    'postgresql: {pg_hba: [local all postgres peer, host all all 127.0.0.1/32 scram-sha-256,' \
    '                      host replication replicator 127.0.0.1/32 scram-sha-256]}'
patiently holds "NOT $open"
query "SELECT pg_reload_conf()" >/dev/null
# Those who were reading from the standby would become writers.
query "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE client_addr <> '127.0.0.1'" >/dev/null

# Patroni elects only synchronous standbys, and a strict primary with no standby commits nothing.
patiently control edit-config --force --quiet --set synchronous_mode=false
patiently holds "NOT pg_is_in_recovery() AND current_setting('synchronous_standby_names') = ''"

"$@"

override "$electable"
patiently holds "$open"
