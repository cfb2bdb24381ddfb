-- Transactions across services. `progress` is the decision log.
CREATE TABLE evenkeel_transactions (
    id          TEXT NOT NULL PRIMARY KEY,
    coordinator TEXT NOT NULL,
    status      TEXT NOT NULL,
    plan        TEXT NOT NULL,
    progress    TEXT NOT NULL,
    -- Random, and new with each write, which must name the one before.
    stamp       INTEGER NOT NULL,
    created_at  TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    updated_at  TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now'))
);
CREATE INDEX evenkeel_transactions_by_status ON evenkeel_transactions (status, created_at, id);

-- What a participant in this database has done for each branch.
CREATE TABLE evenkeel_branches (
    gid        TEXT NOT NULL,
    branch_id  TEXT NOT NULL,
    state      TEXT NOT NULL,
    created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    PRIMARY KEY (gid, branch_id)
);
CREATE INDEX evenkeel_branches_by_time ON evenkeel_branches (created_at);
