-- The log. With one writer at a time, a `seq` that is never reused is the order of commits.
CREATE TABLE evenkeel_outbox (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at   TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    deliver_at   TEXT CONSTRAINT "deliver_at must be a time such as 2030-01-31 12:00:00Z"
                 CHECK (deliver_at IS NULL OR deliver_at LIKE '____-__-__%' AND datetime(deliver_at) IS NOT NULL),
    replay_of    INTEGER,
    -- A ULID: the millisecond, five bits a digit, and 64 random bits.
    id           TEXT NOT NULL DEFAULT (
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 45 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 40 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 35 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 30 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 25 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 20 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 15 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 10 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 5 & 31), 1) ||
        substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', 1 + (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) >> 0 & 31), 1) ||
        hex(randomblob(8))),
    topic        TEXT NOT NULL,
    message_key  TEXT,
    event_type   TEXT,
    content_type TEXT,
    headers      TEXT,
    payload      BLOB
);
CREATE INDEX evenkeel_outbox_by_id ON evenkeel_outbox (id);
CREATE INDEX evenkeel_outbox_by_key ON evenkeel_outbox (message_key);
CREATE INDEX evenkeel_outbox_scheduled ON evenkeel_outbox (seq) WHERE deliver_at IS NOT NULL;

-- One row.
CREATE TABLE evenkeel_log (source TEXT NOT NULL PRIMARY KEY);
INSERT INTO evenkeel_log VALUES ('evenkeel:' || lower(hex(randomblob(6))));

CREATE TABLE evenkeel_subscriptions (
    name      TEXT NOT NULL PRIMARY KEY,
    publisher TEXT NOT NULL,
    last_seq  INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE evenkeel_leases (
    name       TEXT NOT NULL PRIMARY KEY,
    holder     TEXT NOT NULL,
    epoch      INTEGER NOT NULL,
    expires_at TEXT NOT NULL
);

-- Messages set aside by a relay or a consumer: failed, waiting behind a failure, or scheduled.
CREATE TABLE evenkeel_held (
    place        INTEGER PRIMARY KEY AUTOINCREMENT,
    side         TEXT NOT NULL,
    owner        TEXT NOT NULL,
    key_hash     INTEGER,
    bucket       INTEGER,
    log_seq      INTEGER,
    state        TEXT NOT NULL,
    due_at       TEXT,
    attempts     INTEGER NOT NULL DEFAULT 0,
    error        TEXT,
    history      TEXT,
    size         INTEGER NOT NULL,
    id           TEXT NOT NULL,
    source       TEXT NOT NULL,
    topic        TEXT NOT NULL,
    message_key  BLOB,
    event_type   TEXT,
    content_type TEXT,
    created_at   TEXT NOT NULL,
    headers      TEXT,
    payload      BLOB,
    UNIQUE (log_seq, owner)
);
CREATE INDEX evenkeel_held_by_key ON evenkeel_held (key_hash, state, place);
CREATE INDEX evenkeel_held_by_state ON evenkeel_held (state, due_at, place);
CREATE INDEX evenkeel_held_by_id ON evenkeel_held (id);

CREATE TABLE evenkeel_held_keys (
    key_hash INTEGER PRIMARY KEY,
    side     TEXT NOT NULL,
    owner    TEXT NOT NULL,
    part     TEXT NOT NULL,
    due_at   TEXT,
    claimed  INTEGER NOT NULL DEFAULT 0,
    suspect  INTEGER NOT NULL DEFAULT 0,
    started  INTEGER
);
CREATE INDEX evenkeel_held_keys_by_due ON evenkeel_held_keys (side, owner, due_at);

CREATE TABLE evenkeel_consumers (
    name            TEXT NOT NULL PRIMARY KEY,
    sharded         INTEGER NOT NULL DEFAULT 0,
    forgotten_until TEXT
);

CREATE TABLE evenkeel_inbox (
    id          TEXT NOT NULL,
    consumer    TEXT NOT NULL,
    source      TEXT NOT NULL,
    batch       INTEGER NOT NULL,
    bucket      INTEGER,
    received_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (id, consumer, source)
) WITHOUT ROWID;
CREATE INDEX evenkeel_inbox_by_age ON evenkeel_inbox (consumer, received_at);

CREATE TABLE evenkeel_offsets (
    consumer       TEXT NOT NULL,
    part           TEXT NOT NULL,
    epoch          INTEGER NOT NULL DEFAULT 0,
    holder         TEXT,
    next_offset    INTEGER,
    latest_stamp   INTEGER NOT NULL DEFAULT 0,
    unclean_starts INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (consumer, part)
);

CREATE TABLE evenkeel_requests (
    key_digest     TEXT NOT NULL PRIMARY KEY,
    request_digest TEXT NOT NULL,
    result         TEXT,
    bucket         INTEGER,
    expires_at     TEXT NOT NULL
);
CREATE INDEX evenkeel_requests_by_expiry ON evenkeel_requests (expires_at);

-- The log, with `passed` = 1 where every subscription has read the row.
CREATE VIEW evenkeel_logged AS
SELECT seq, id, topic, message_key, event_type, created_at,
       strftime('%Y-%m-%d %H:%M:%f', deliver_at) AS deliver_at, replay_of,
       seq <= (SELECT coalesce(min(last_seq), 0) FROM evenkeel_subscriptions) AS passed
FROM evenkeel_outbox;

CREATE VIEW evenkeel_messages AS
SELECT id, topic, message_key,
       CASE WHEN passed = 1 THEN 'published' WHEN deliver_at > created_at THEN 'scheduled' ELSE 'pending' END AS status,
       NULL AS error, created_at, seq
FROM evenkeel_logged l
WHERE replay_of IS NULL AND NOT EXISTS (SELECT 1 FROM evenkeel_held h WHERE h.log_seq = l.seq)
UNION ALL
SELECT id, topic, CAST(message_key AS TEXT),
       CASE WHEN state IN ('retrying', 'parked') THEN 'failed' ELSE state END,
       error, created_at, log_seq
FROM evenkeel_held
WHERE side = 'relay' AND state <> 'appended';
