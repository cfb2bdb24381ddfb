-- The compensations whose SQL has committed in this database.
CREATE TABLE IF NOT EXISTS evenkeel_applied (
    idempotency_key VARCHAR(64) NOT NULL PRIMARY KEY,
    applied_at      DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
