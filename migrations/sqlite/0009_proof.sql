-- What each job has compared, from the time at which that changed.
CREATE TABLE evenkeel_definitions (
    job        TEXT NOT NULL,
    version    INTEGER NOT NULL,
    defined_at TEXT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (job, version)
);

-- The periods whose keys are remembered.
CREATE TABLE evenkeel_read_periods (
    job     TEXT NOT NULL,
    period  TEXT NOT NULL,
    -- 1 if it was read after its end, from input that looked whole.
    whole   INTEGER NOT NULL,
    read_at TEXT NOT NULL,
    files   TEXT NOT NULL,
    PRIMARY KEY (job, period)
);

-- The keys that a side had in a period. The first 10 bits of a key's hash are its bucket, and the last 32 are listed.
CREATE TABLE evenkeel_read_keys (
    job     TEXT NOT NULL,
    bucket  INTEGER NOT NULL,
    period  TEXT NOT NULL,
    side    INTEGER NOT NULL,
    -- Tells apart several readings of one period.
    reading INTEGER NOT NULL,
    hashes  BLOB NOT NULL,
    PRIMARY KEY (job, bucket, period, side, reading)
);
CREATE INDEX evenkeel_read_keys_by_period ON evenkeel_read_keys (job, period);

CREATE INDEX evenkeel_compensations_by_key ON evenkeel_compensations (idempotency_key);
