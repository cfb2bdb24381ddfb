-- Every change to a job's discrepancies and compensations is made under a lock on its row here.
CREATE TABLE IF NOT EXISTS evenkeel_jobs (
    name            VARCHAR(255) NOT NULL PRIMARY KEY,
    -- What a write-off needs, so that deciding takes no configuration.
    policy          LONGTEXT NOT NULL,
    -- The last firing whose periods were queued.
    scheduled_at    DATETIME(6),
    -- Settled discrepancies from before this have been removed.
    forgotten_until DATETIME(6)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_runs (
    id          BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    job         VARCHAR(255) NOT NULL,
    -- Empty if the job has no periods.
    period      VARCHAR(64) NOT NULL,
    -- Set if only one record was checked.
    record_key  LONGTEXT,
    status      VARCHAR(64) NOT NULL,
    started_at  DATETIME(6) NOT NULL,
    finished_at DATETIME(6),
    error       LONGTEXT,
    report      LONGTEXT,
    layout      LONGTEXT,
    INDEX by_job (job, id),
    INDEX by_period (job, period, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_discrepancies (
    id         BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    key_hash   BIGINT NOT NULL,
    -- Hashes: of the job and the status, and of the columns of evenkeel_shelves.
    bay        BIGINT NOT NULL,
    shelf      BIGINT NOT NULL,
    -- Raised whenever the evidence changes.
    version    BIGINT NOT NULL,
    run        BIGINT NOT NULL,
    created_at DATETIME(6) NOT NULL,
    opens_at   DATETIME(6) NOT NULL,
    checked_at DATETIME(6) NOT NULL,
    job        VARCHAR(255) NOT NULL,
    status     VARCHAR(64) NOT NULL,
    kind       VARCHAR(64) NOT NULL,
    period     VARCHAR(64) NOT NULL,
    -- The period that must run before it may open.
    awaits     VARCHAR(64),
    -- Why none of its compensations is automatic.
    doubt      LONGTEXT,
    amount     LONGTEXT,
    currency   VARCHAR(64) NOT NULL,
    assignee   VARCHAR(255),
    record_key LONGTEXT NOT NULL,
    evidence   LONGTEXT NOT NULL,
    INDEX by_key (key_hash),
    INDEX by_status (bay, shelf, id),
    INDEX by_assignee (assignee, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- A shelf has the discrepancies that agree in these columns, and its number is a hash of them.
CREATE TABLE IF NOT EXISTS evenkeel_shelves (
    shelf    BIGINT NOT NULL PRIMARY KEY,
    job      VARCHAR(255) NOT NULL,
    status   VARCHAR(64) NOT NULL,
    kind     VARCHAR(64) NOT NULL,
    period   VARCHAR(64) NOT NULL,
    currency VARCHAR(64) NOT NULL,
    opens_at DATETIME(6) NOT NULL,
    items    BIGINT NOT NULL,
    -- No id on it is outside these.
    oldest   BIGINT NOT NULL,
    newest   BIGINT NOT NULL,
    INDEX by_newest (newest, shelf)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The discrepancies' timelines.
CREATE TABLE IF NOT EXISTS evenkeel_events (
    id          BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    discrepancy BIGINT NOT NULL,
    at          DATETIME(6) NOT NULL,
    what        VARCHAR(64) NOT NULL,
    actor       VARCHAR(255),
    note        LONGTEXT,
    -- The evidence that this event replaced.
    evidence    LONGTEXT,
    INDEX by_discrepancy (discrepancy)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_compensations (
    id              BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    discrepancy     BIGINT NOT NULL,
    version         BIGINT NOT NULL,
    needed          BIGINT NOT NULL,
    attempts        BIGINT NOT NULL,
    -- 1 if it may have taken effect and the sides have not shown it.
    unconfirmed     BIGINT NOT NULL,
    created_at      DATETIME(6) NOT NULL,
    updated_at      DATETIME(6) NOT NULL,
    job             VARCHAR(255) NOT NULL,
    status          VARCHAR(64) NOT NULL,
    rule            VARCHAR(255) NOT NULL,
    idempotency_key VARCHAR(64) NOT NULL,
    digest          VARCHAR(64) NOT NULL,
    amount          LONGTEXT,
    currency        VARCHAR(64) NOT NULL,
    proposer        VARCHAR(255),
    approvers       LONGTEXT NOT NULL,
    note            LONGTEXT,
    error           LONGTEXT,
    action          LONGTEXT NOT NULL,
    INDEX by_discrepancy (discrepancy),
    INDEX by_status (job, status, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Counts and sums of what is unsettled, kept in step so that no overview has to read it all.
CREATE TABLE IF NOT EXISTS evenkeel_tallies (
    job      VARCHAR(255) NOT NULL,
    status   VARCHAR(64) NOT NULL,
    currency VARCHAR(64) NOT NULL,
    day      BIGINT NOT NULL,
    items    BIGINT NOT NULL,
    amount   LONGTEXT NOT NULL,
    PRIMARY KEY (job, day, status, currency)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
