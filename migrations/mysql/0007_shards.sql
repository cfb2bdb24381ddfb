-- One row, if this database is a shard. `founders` is set until every shard has its first buckets.
CREATE TABLE IF NOT EXISTS evenkeel_shard (
    one      BIGINT NOT NULL PRIMARY KEY,
    name     VARCHAR(64) NOT NULL,
    founders TEXT
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The buckets that this shard has or had.
CREATE TABLE IF NOT EXISTS evenkeel_buckets (
    bucket  BIGINT NOT NULL PRIMARY KEY,
    state   VARCHAR(16) NOT NULL,
    peer    VARCHAR(64),
    fence   BIGINT NOT NULL DEFAULT 0,
    details MEDIUMTEXT
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The buckets whose new messages wait for the older ones that another shard still has.
CREATE TABLE IF NOT EXISTS evenkeel_gates (
    bucket BIGINT NOT NULL PRIMARY KEY,
    shard  VARCHAR(64) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The lightest load among the instances that would like to lead this shard's relay.
CREATE TABLE IF NOT EXISTS evenkeel_bids (
    subscription VARCHAR(255) NOT NULL PRIMARY KEY,
    leads        BIGINT NOT NULL,
    expires_at   DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- One row. A replica that shows a beat has all that was committed before it.
CREATE TABLE IF NOT EXISTS evenkeel_heartbeat (
    one     BIGINT NOT NULL PRIMARY KEY,
    beat_at DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
INSERT IGNORE INTO evenkeel_heartbeat VALUES (1, UTC_TIMESTAMP(6));
