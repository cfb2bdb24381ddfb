-- The compensations whose SQL has committed in this database.
CREATE TABLE IF NOT EXISTS evenkeel_applied (
    idempotency_key TEXT NOT NULL PRIMARY KEY,
    applied_at      TEXT NOT NULL
);
