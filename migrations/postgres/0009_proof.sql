-- What each job has compared, from the time at which that changed.
CREATE TABLE evenkeel_definitions (
    job        TEXT COLLATE "C" NOT NULL,
    version    BIGINT NOT NULL,
    defined_at TIMESTAMPTZ NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (job, version)
);

-- The periods whose keys are remembered.
CREATE TABLE evenkeel_read_periods (
    job     TEXT COLLATE "C" NOT NULL,
    period  TEXT COLLATE "C" NOT NULL,
    -- 1 if it was read after its end, from input that looked whole.
    whole   BIGINT NOT NULL,
    read_at TIMESTAMPTZ NOT NULL,
    files   TEXT NOT NULL,
    PRIMARY KEY (job, period)
);

-- The keys that a side had in a period. The first 10 bits of a key's hash are its bucket, and the last 32 are listed.
CREATE TABLE evenkeel_read_keys (
    job     TEXT COLLATE "C" NOT NULL,
    bucket  BIGINT NOT NULL,
    period  TEXT COLLATE "C" NOT NULL,
    side    BIGINT NOT NULL,
    -- Tells apart several readings of one period.
    reading BIGINT NOT NULL,
    hashes  BYTEA NOT NULL,
    PRIMARY KEY (job, bucket, period, side, reading)
);
CREATE INDEX evenkeel_read_keys_by_period ON evenkeel_read_keys (job, period);

CREATE INDEX evenkeel_compensations_by_key ON evenkeel_compensations (idempotency_key);
