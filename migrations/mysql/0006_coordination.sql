-- Transactions across services. `progress` is the decision log.
CREATE TABLE IF NOT EXISTS evenkeel_transactions (
    id          VARCHAR(128) NOT NULL PRIMARY KEY,
    coordinator VARCHAR(128) NOT NULL,
    status      VARCHAR(64) NOT NULL,
    plan        LONGTEXT NOT NULL,
    progress    LONGTEXT NOT NULL,
    -- Random, and new with each write, which must name the one before.
    stamp       BIGINT NOT NULL,
    created_at  DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    updated_at  DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    INDEX by_status (status, created_at, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- What a participant in this database has done for each branch.
CREATE TABLE IF NOT EXISTS evenkeel_branches (
    gid        VARCHAR(128) NOT NULL,
    branch_id  VARCHAR(64) NOT NULL,
    state      VARCHAR(64) NOT NULL,
    created_at DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    PRIMARY KEY (gid, branch_id),
    INDEX by_time (created_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
