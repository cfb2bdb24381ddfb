-- Transactions across services. `progress` is the decision log.
CREATE TABLE evenkeel_transactions (
    id          TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    coordinator TEXT COLLATE "C" NOT NULL,
    status      TEXT COLLATE "C" NOT NULL,
    plan        TEXT NOT NULL,
    progress    TEXT NOT NULL,
    -- Random, and new with each write, which must name the one before.
    stamp       BIGINT NOT NULL,
    created_at  TIMESTAMPTZ NOT NULL DEFAULT statement_timestamp(),
    updated_at  TIMESTAMPTZ NOT NULL DEFAULT statement_timestamp()
);
CREATE INDEX evenkeel_transactions_by_status ON evenkeel_transactions (status, created_at, id);

-- What a participant in this database has done for each branch.
CREATE TABLE evenkeel_branches (
    gid        TEXT COLLATE "C" NOT NULL,
    branch_id  TEXT COLLATE "C" NOT NULL,
    state      TEXT COLLATE "C" NOT NULL,
    created_at TIMESTAMPTZ NOT NULL DEFAULT statement_timestamp(),
    PRIMARY KEY (gid, branch_id)
);
CREATE INDEX evenkeel_branches_by_time ON evenkeel_branches (created_at);
