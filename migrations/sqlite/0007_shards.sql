-- One row, if this database is a shard. `founders` is set until every shard has its first buckets.
CREATE TABLE evenkeel_shard (
    one      INTEGER PRIMARY KEY CHECK (one = 1),
    name     TEXT NOT NULL,
    founders TEXT
);

-- The buckets that this shard has or had.
CREATE TABLE evenkeel_buckets (
    bucket  INTEGER PRIMARY KEY,
    state   TEXT NOT NULL,
    peer    TEXT,
    fence   INTEGER NOT NULL DEFAULT 0,
    details TEXT
);

-- The buckets whose new messages wait for the older ones that another shard still has.
CREATE TABLE evenkeel_gates (
    bucket INTEGER PRIMARY KEY,
    shard  TEXT NOT NULL
);

-- The lightest load among the instances that would like to lead this shard's relay.
CREATE TABLE evenkeel_bids (
    subscription TEXT NOT NULL PRIMARY KEY,
    leads        INTEGER NOT NULL,
    expires_at   TEXT NOT NULL
);

-- One row. A replica that shows a beat has all that was committed before it.
CREATE TABLE evenkeel_heartbeat (
    one     INTEGER PRIMARY KEY CHECK (one = 1),
    beat_at TEXT NOT NULL
);
INSERT INTO evenkeel_heartbeat VALUES (1, strftime('%Y-%m-%d %H:%M:%f', 'now'));
