-- The compensations whose SQL has committed in this database.
CREATE TABLE IF NOT EXISTS evenkeel_applied (
    idempotency_key TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    applied_at      TIMESTAMPTZ NOT NULL
);
