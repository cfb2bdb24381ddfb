-- The log. The relay stamps committed rows with a `batch`, and reads them by (batch, seq).
CREATE TABLE IF NOT EXISTS evenkeel_outbox (
    seq          BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    -- Not NULL, so that the stamp changes the row in place.
    batch        BIGINT NOT NULL DEFAULT -1,
    created_at   DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    -- TIMESTAMP, so that a time written in any session's zone means the same instant to the relay.
    deliver_at   TIMESTAMP(6) NULL DEFAULT NULL,
    replay_of    BIGINT,
    -- A ULID: the millisecond, moved from CONV's digits to Crockford's, and the server's own counter.
    id           VARCHAR(255) NOT NULL DEFAULT (CONCAT(
        REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(
        REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(REPLACE(
            LPAD(CONV(FLOOR(UNIX_TIMESTAMP(NOW(3)) * 1000), 10, 32), 10, '0'),
        'V', 'Z'), 'U', 'Y'), 'T', 'X'), 'S', 'W'), 'R', 'V'), 'Q', 'T'), 'P', 'S'),
        'O', 'R'), 'N', 'Q'), 'M', 'P'), 'L', 'N'), 'K', 'M'), 'J', 'K'), 'I', 'J'),
        LPAD(HEX(UUID_SHORT()), 16, '0'))),
    topic        VARCHAR(255) NOT NULL,
    message_key  VARCHAR(1024),
    event_type   VARCHAR(255),
    content_type VARCHAR(255),
    headers      JSON,
    payload      LONGBLOB,
    INDEX by_batch (batch, seq),
    INDEX by_id (id),
    INDEX by_key (message_key(191)),
    INDEX scheduled (deliver_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- One row. Locking it gives the right to stamp the next batch.
CREATE TABLE IF NOT EXISTS evenkeel_log (
    source      VARCHAR(64) NOT NULL PRIMARY KEY,
    last_batch  BIGINT NOT NULL DEFAULT 0,
    -- No row above it has a stamp.
    highest_seq BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
INSERT INTO evenkeel_log (source)
SELECT CONCAT('evenkeel:', LEFT(SHA2(CONCAT(UUID(), RAND()), 256), 12)) FROM DUAL
WHERE NOT EXISTS (SELECT 1 FROM evenkeel_log);

CREATE TABLE IF NOT EXISTS evenkeel_subscriptions (
    name       VARCHAR(255) NOT NULL PRIMARY KEY,
    publisher  VARCHAR(64) NOT NULL,
    last_batch BIGINT NOT NULL DEFAULT 0,
    last_seq   BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_leases (
    name       VARCHAR(300) NOT NULL PRIMARY KEY,
    holder     VARCHAR(255) NOT NULL,
    epoch      BIGINT NOT NULL,
    expires_at DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Messages set aside by a relay or a consumer: failed, waiting behind a failure, or scheduled.
CREATE TABLE IF NOT EXISTS evenkeel_held (
    place        BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    side         VARCHAR(16) NOT NULL,
    owner        VARCHAR(255) NOT NULL,
    key_hash     BIGINT,
    bucket       SMALLINT,
    log_seq      BIGINT,
    state        VARCHAR(16) NOT NULL,
    due_at       DATETIME(6),
    attempts     BIGINT NOT NULL DEFAULT 0,
    error        TEXT,
    history      MEDIUMTEXT,
    size         BIGINT NOT NULL,
    id           VARCHAR(255) NOT NULL,
    source       VARCHAR(255) NOT NULL,
    topic        VARCHAR(255) NOT NULL,
    message_key  LONGBLOB,
    event_type   VARCHAR(255),
    content_type VARCHAR(255),
    headers      LONGTEXT,
    payload      LONGBLOB,
    created_at   DATETIME(6) NOT NULL,
    UNIQUE by_log_seq (log_seq, owner),
    INDEX by_key (key_hash, state, place),
    INDEX by_state (state, due_at, place),
    INDEX by_id (id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_held_keys (
    key_hash BIGINT NOT NULL PRIMARY KEY,
    side     VARCHAR(16) NOT NULL,
    owner    VARCHAR(255) NOT NULL,
    part     VARCHAR(400) NOT NULL,
    due_at   DATETIME(6),
    claimed  BIGINT NOT NULL DEFAULT 0,
    suspect  BIGINT NOT NULL DEFAULT 0,
    started  BIGINT,
    INDEX by_due (side, owner, due_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_consumers (
    name            VARCHAR(255) NOT NULL PRIMARY KEY,
    sharded         BIGINT NOT NULL DEFAULT 0,
    forgotten_until DATETIME(6)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Binary, since even a binary collation takes 'a' and 'a ' for the same.
CREATE TABLE IF NOT EXISTS evenkeel_inbox (
    id          VARBINARY(255) NOT NULL,
    consumer    VARBINARY(255) NOT NULL,
    source      VARBINARY(255) NOT NULL,
    batch       BIGINT NOT NULL,
    bucket      SMALLINT,
    received_at DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    PRIMARY KEY (id, consumer, source),
    INDEX by_age (consumer, received_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_offsets (
    consumer       VARCHAR(255) NOT NULL,
    part           VARCHAR(400) NOT NULL,
    epoch          BIGINT NOT NULL DEFAULT 0,
    holder         VARCHAR(255),
    next_offset    BIGINT,
    latest_stamp   BIGINT NOT NULL DEFAULT 0,
    unclean_starts BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (consumer, part)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_requests (
    key_digest     CHAR(64) NOT NULL PRIMARY KEY,
    request_digest CHAR(64) NOT NULL,
    result         LONGTEXT,
    bucket         SMALLINT,
    expires_at     DATETIME(6) NOT NULL,
    INDEX by_expiry (expires_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The log, with `passed` = 1 where every subscription has read the row.
-- A subquery, since with a join MySQL sorts the whole log to give its first or its last rows.
CREATE OR REPLACE ALGORITHM = MERGE SQL SECURITY INVOKER VIEW evenkeel_logged AS
SELECT o.seq, o.id, o.topic, o.message_key, o.event_type, o.created_at, o.deliver_at, o.replay_of,
       CASE WHEN o.batch > 0 AND (o.batch, o.seq) <= (
           SELECT last_batch, last_seq FROM evenkeel_subscriptions ORDER BY last_batch, last_seq LIMIT 1
       ) THEN 1 ELSE 0 END AS passed
FROM evenkeel_outbox o;

CREATE OR REPLACE SQL SECURITY INVOKER VIEW evenkeel_messages AS
SELECT id, topic, message_key,
       CASE WHEN passed = 1 THEN _utf8mb4'published'
            WHEN UNIX_TIMESTAMP(deliver_at) * 1000000 > TIMESTAMPDIFF(MICROSECOND, '1970-01-01', created_at)
            THEN _utf8mb4'scheduled'
            ELSE _utf8mb4'pending' END COLLATE utf8mb4_bin AS status,
       NULL AS error, created_at, seq
FROM evenkeel_logged l
WHERE replay_of IS NULL AND NOT EXISTS (SELECT 1 FROM evenkeel_held h WHERE h.log_seq = l.seq)
UNION ALL
SELECT id, topic, CAST(message_key AS CHAR(1024) CHARACTER SET utf8mb4) COLLATE utf8mb4_bin,
       CASE WHEN state IN ('retrying', 'parked') THEN 'failed' ELSE state END COLLATE utf8mb4_bin,
       error, created_at, log_seq
FROM evenkeel_held
WHERE side = 'relay' AND state <> 'appended';
