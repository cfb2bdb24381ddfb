-- `topic_id` names the cluster and the topic that the offset belongs to. `final_offset` is where the partition ended,
-- if its reader saw the topic go.
ALTER TABLE evenkeel_offsets ADD COLUMN topic_id TEXT;
ALTER TABLE evenkeel_offsets ADD COLUMN final_offset INTEGER;

-- Each name that a consumer has had in this database.
CREATE TABLE evenkeel_registrations (
    consumer     TEXT NOT NULL PRIMARY KEY,
    -- With spaces between them.
    topics       TEXT NOT NULL,
    seen_at      TEXT,
    renamed_to   TEXT,
    -- Set once the consumer has left its Kafka group to that of another database.
    group_suffix TEXT,
    -- Tells this database's members of the group from others.
    group_token  INTEGER NOT NULL DEFAULT 0
);

-- The partitions that are stopped because Kafka no longer has what their consumer needs.
CREATE TABLE evenkeel_losses (
    consumer     TEXT NOT NULL,
    part         TEXT NOT NULL,
    -- The first offset that was deleted unread, or NULL if that is not known.
    first_offset INTEGER,
    noticed_at   TEXT NOT NULL,
    state        TEXT NOT NULL,
    PRIMARY KEY (consumer, part)
);
