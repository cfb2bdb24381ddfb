-- Work that falls due.
CREATE TABLE evenkeel_due (
    queue         TEXT NOT NULL,
    subject       TEXT NOT NULL,
    due_at        TEXT NOT NULL,
    attempts      INTEGER NOT NULL DEFAULT 0,
    -- Raised when it is asked for again, so that a worker who began earlier does not finish it.
    requests      INTEGER NOT NULL DEFAULT 0,
    claim         INTEGER,
    claimed_until TEXT,
    PRIMARY KEY (queue, subject)
);
CREATE INDEX evenkeel_due_by_time ON evenkeel_due (queue, due_at, subject);

CREATE TABLE evenkeel_users (
    name          TEXT NOT NULL PRIMARY KEY,
    role          TEXT NOT NULL,
    password_hash TEXT,
    created_at    TEXT NOT NULL
);

-- API tokens, browser sessions and one-time links, by their SHA-256.
CREATE TABLE evenkeel_tokens (
    digest     TEXT NOT NULL PRIMARY KEY,
    purpose    TEXT NOT NULL,
    user_name  TEXT,
    created_at TEXT NOT NULL,
    expires_at TEXT
);
CREATE INDEX evenkeel_tokens_by_user ON evenkeel_tokens (user_name);

-- Recent failures to sign in, by the SHA-256 of the name that was tried.
CREATE TABLE evenkeel_throttles (
    digest       TEXT NOT NULL PRIMARY KEY,
    failures     INTEGER NOT NULL,
    locked_until TEXT NOT NULL
);

-- What people did.
CREATE TABLE evenkeel_audit (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    at           TEXT NOT NULL,
    actor        TEXT NOT NULL,
    action       TEXT NOT NULL,
    subject      TEXT NOT NULL,
    reason       TEXT,
    state_before TEXT,
    state_after  TEXT
);
CREATE INDEX evenkeel_audit_by_actor ON evenkeel_audit (actor, id);
CREATE INDEX evenkeel_audit_by_action ON evenkeel_audit (action, id);
CREATE INDEX evenkeel_audit_by_subject ON evenkeel_audit (subject, id);
CREATE TRIGGER evenkeel_audit_unchanged BEFORE UPDATE ON evenkeel_audit
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER evenkeel_audit_kept BEFORE DELETE ON evenkeel_audit WHEN OLD.at >= datetime('now', '-365 days')
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only, and keeps each entry for at least a year'); END;

-- The latest alert about each subject.
CREATE TABLE evenkeel_alerts (
    subject   TEXT NOT NULL PRIMARY KEY,
    kind      TEXT NOT NULL,
    job       TEXT NOT NULL,
    message   TEXT NOT NULL,
    raised_at TEXT NOT NULL,
    sent_at   TEXT
);
CREATE INDEX evenkeel_alerts_by_time ON evenkeel_alerts (raised_at);

-- The processes that are running, as they report themselves.
CREATE TABLE evenkeel_instances (
    name       TEXT NOT NULL PRIMARY KEY,
    version    TEXT NOT NULL,
    services   TEXT NOT NULL,
    started_at TEXT NOT NULL,
    seen_at    TEXT NOT NULL
);

-- The measures that the charts show, once a minute.
CREATE TABLE evenkeel_samples (
    minute   INTEGER NOT NULL PRIMARY KEY,
    measures TEXT NOT NULL
);

-- The relays and consumers that a person has paused.
CREATE TABLE evenkeel_pauses (
    service   TEXT NOT NULL PRIMARY KEY,
    actor     TEXT NOT NULL,
    paused_at TEXT NOT NULL
);
