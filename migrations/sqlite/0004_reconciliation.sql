-- Every change to a job's discrepancies and compensations is made under a lock on its row here.
CREATE TABLE evenkeel_jobs (
    name            TEXT NOT NULL PRIMARY KEY,
    -- What a write-off needs, so that deciding takes no configuration.
    policy          TEXT NOT NULL,
    -- The last firing whose periods were queued.
    scheduled_at    TEXT,
    -- Settled discrepancies from before this have been removed.
    forgotten_until TEXT
);

CREATE TABLE evenkeel_runs (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    job         TEXT NOT NULL,
    -- Empty if the job has no periods.
    period      TEXT NOT NULL,
    -- Set if only one record was checked.
    record_key  TEXT,
    status      TEXT NOT NULL,
    started_at  TEXT NOT NULL,
    finished_at TEXT,
    error       TEXT,
    report      TEXT,
    layout      TEXT
);
CREATE INDEX evenkeel_runs_by_job ON evenkeel_runs (job, id);
CREATE INDEX evenkeel_runs_by_period ON evenkeel_runs (job, period, id);

CREATE TABLE evenkeel_discrepancies (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    key_hash   INTEGER NOT NULL,
    -- Hashes: of the job and the status, and of the columns of evenkeel_shelves.
    bay        INTEGER NOT NULL,
    shelf      INTEGER NOT NULL,
    -- Raised whenever the evidence changes.
    version    INTEGER NOT NULL,
    run        INTEGER NOT NULL,
    created_at TEXT NOT NULL,
    opens_at   TEXT NOT NULL,
    checked_at TEXT NOT NULL,
    job        TEXT NOT NULL,
    status     TEXT NOT NULL,
    kind       TEXT NOT NULL,
    period     TEXT NOT NULL,
    -- The period that must run before it may open.
    awaits     TEXT,
    -- Why none of its compensations is automatic.
    doubt      TEXT,
    amount     TEXT,
    currency   TEXT NOT NULL,
    assignee   TEXT,
    record_key TEXT NOT NULL,
    evidence   TEXT NOT NULL
);
CREATE INDEX evenkeel_discrepancies_by_key ON evenkeel_discrepancies (key_hash);
CREATE INDEX evenkeel_discrepancies_by_status ON evenkeel_discrepancies (bay, shelf, id);
CREATE INDEX evenkeel_discrepancies_by_assignee ON evenkeel_discrepancies (assignee, id) WHERE assignee IS NOT NULL;

-- A shelf has the discrepancies that agree in these columns, and its number is a hash of them.
CREATE TABLE evenkeel_shelves (
    shelf    INTEGER NOT NULL PRIMARY KEY,
    job      TEXT NOT NULL,
    status   TEXT NOT NULL,
    kind     TEXT NOT NULL,
    period   TEXT NOT NULL,
    currency TEXT NOT NULL,
    opens_at TEXT NOT NULL,
    items    INTEGER NOT NULL,
    -- No id on it is outside these.
    oldest   INTEGER NOT NULL,
    newest   INTEGER NOT NULL
);
CREATE INDEX evenkeel_shelves_by_newest ON evenkeel_shelves (newest, shelf);

-- The discrepancies' timelines.
CREATE TABLE evenkeel_events (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    discrepancy INTEGER NOT NULL,
    at          TEXT NOT NULL,
    what        TEXT NOT NULL,
    actor       TEXT,
    note        TEXT,
    -- The evidence that this event replaced.
    evidence    TEXT
);
CREATE INDEX evenkeel_events_by_discrepancy ON evenkeel_events (discrepancy);

CREATE TABLE evenkeel_compensations (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    discrepancy     INTEGER NOT NULL,
    version         INTEGER NOT NULL,
    needed          INTEGER NOT NULL,
    attempts        INTEGER NOT NULL,
    -- 1 if it may have taken effect and the sides have not shown it.
    unconfirmed     INTEGER NOT NULL,
    created_at      TEXT NOT NULL,
    updated_at      TEXT NOT NULL,
    job             TEXT NOT NULL,
    status          TEXT NOT NULL,
    rule            TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    digest          TEXT NOT NULL,
    amount          TEXT,
    currency        TEXT NOT NULL,
    proposer        TEXT,
    approvers       TEXT NOT NULL,
    note            TEXT,
    error           TEXT,
    action          TEXT NOT NULL
);
CREATE INDEX evenkeel_compensations_by_discrepancy ON evenkeel_compensations (discrepancy);
CREATE INDEX evenkeel_compensations_by_status ON evenkeel_compensations (job, status, id);

-- Counts and sums of what is unsettled, kept in step so that no overview has to read it all.
CREATE TABLE evenkeel_tallies (
    job      TEXT NOT NULL,
    status   TEXT NOT NULL,
    currency TEXT NOT NULL,
    day      INTEGER NOT NULL,
    items    INTEGER NOT NULL,
    amount   TEXT NOT NULL,
    PRIMARY KEY (job, day, status, currency)
);
