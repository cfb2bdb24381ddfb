# What all five nodes share. install.sh adds each node's name, addresses and passwords.
scope: evenkeel

zookeeper:
  hosts: [site1a-repl:2181, site1b-repl:2181, site2a-repl:2181, site2b-repl:2181, remote-repl:2181]

restapi:
  listen: 0.0.0.0:8008

# Read only when the cluster is first made. Later, use `patronictl edit-config`.
bootstrap:
  initdb: [data-checksums, encoding: UTF8]
  dcs:
    # A primary that has lost ZooKeeper steps down before its key expires: loop_wait + 2 * retry_timeout <= ttl.
    ttl: 20
    loop_wait: 2
    retry_timeout: 9

    # Of the three standbys that qualify, only one shares the primary's site, so any two include the other site.
    # Patroni makes do with one while it has no more, and strict mode keeps it from going down to none.
    synchronous_mode: true
    synchronous_mode_strict: true
    synchronous_node_count: 2
    # A synchronous standby has every acknowledged commit however far it lags, and no other is elected.
    maximum_lag_on_failover: 1099511627776

    postgresql:
      use_pg_rewind: true
      parameters:
        max_connections: 300
        # Commits wait for a vanished standby until the primary gives up on it.
        wal_sender_timeout: 4s
        wal_receiver_timeout: 4s
        wal_retrieve_retry_interval: 1s
        # For a node that returns after Patroni has dropped its slot.
        wal_keep_size: 1GB
        # A vanished client's open transaction holds locks that its successor needs. See also role.sql.
        tcp_keepalives_idle: 1
        tcp_keepalives_interval: 1
        tcp_keepalives_count: 2
        client_connection_check_interval: 1s

postgresql:
  data_dir: /var/lib/postgresql/evenkeel
  use_unix_socket: true
  parameters:
    unix_socket_directories: /var/run/postgresql
  basebackup: [checkpoint: fast]
  pg_hba:
    - local all postgres peer
    - host all all 127.0.0.1/32 scram-sha-256
    - host replication replicator 127.0.0.1/32 scram-sha-256
    # The application network.
    - host all all 10.1.0.0/16 scram-sha-256
    # The replication network. pg_rewind logs in as the superuser.
    - host replication replicator 10.2.0.0/16 scram-sha-256
    - host all postgres,replicator 10.2.0.0/16 scram-sha-256

# A deposed primary is fenced without one: its commits wait for the standby that took its place.
watchdog:
  mode: "off"
