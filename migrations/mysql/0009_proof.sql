-- What each job has compared, from the time at which that changed.
CREATE TABLE IF NOT EXISTS evenkeel_definitions (
    job        VARCHAR(255) NOT NULL,
    version    BIGINT NOT NULL,
    defined_at DATETIME(6) NOT NULL,
    definition LONGTEXT NOT NULL,
    PRIMARY KEY (job, version)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The periods whose keys are remembered.
CREATE TABLE IF NOT EXISTS evenkeel_read_periods (
    job     VARCHAR(255) NOT NULL,
    period  VARCHAR(64) NOT NULL,
    -- 1 if it was read after its end, from input that looked whole.
    whole   BIGINT NOT NULL,
    read_at DATETIME(6) NOT NULL,
    files   LONGTEXT NOT NULL,
    PRIMARY KEY (job, period)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The keys that a side had in a period. The first 10 bits of a key's hash are its bucket, and the last 32 are listed.
CREATE TABLE IF NOT EXISTS evenkeel_read_keys (
    job     VARCHAR(255) NOT NULL,
    bucket  BIGINT NOT NULL,
    period  VARCHAR(64) NOT NULL,
    side    BIGINT NOT NULL,
    -- Tells apart several readings of one period.
    reading BIGINT NOT NULL,
    hashes  LONGBLOB NOT NULL,
    PRIMARY KEY (job, bucket, period, side, reading),
    INDEX by_period (job, period)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- MySQL has no CREATE INDEX IF NOT EXISTS.
SET @create_index = IF(
    EXISTS (SELECT 1 FROM information_schema.statistics
            WHERE table_schema = DATABASE() AND table_name = 'evenkeel_compensations' AND index_name = 'by_key'),
    'DO 0',
    'CREATE INDEX by_key ON evenkeel_compensations (idempotency_key)'
);
PREPARE create_index FROM @create_index;
EXECUTE create_index;
DEALLOCATE PREPARE create_index;
