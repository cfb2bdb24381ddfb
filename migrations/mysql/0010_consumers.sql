-- `topic_id` names the cluster and the topic that the offset belongs to. `final_offset` is where the partition ended,
-- if its reader saw the topic go.
SET @add_columns = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = DATABASE() AND table_name = 'evenkeel_offsets' AND column_name = 'topic_id'),
    'DO 0',
    'ALTER TABLE evenkeel_offsets ADD COLUMN topic_id VARCHAR(255), ADD COLUMN final_offset BIGINT'
);
PREPARE add_columns FROM @add_columns;
EXECUTE add_columns;
DEALLOCATE PREPARE add_columns;

-- Each name that a consumer has had in this database.
CREATE TABLE IF NOT EXISTS evenkeel_registrations (
    consumer     VARCHAR(255) NOT NULL PRIMARY KEY,
    -- With spaces between them.
    topics       LONGTEXT NOT NULL,
    seen_at      DATETIME(6),
    renamed_to   VARCHAR(255),
    -- Set once the consumer has left its Kafka group to that of another database.
    group_suffix VARCHAR(255),
    -- Tells this database's members of the group from others.
    group_token  BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The partitions that are stopped because Kafka no longer has what their consumer needs.
CREATE TABLE IF NOT EXISTS evenkeel_losses (
    consumer     VARCHAR(255) NOT NULL,
    part         VARCHAR(400) NOT NULL,
    -- The first offset that was deleted unread, or NULL if that is not known.
    first_offset BIGINT,
    noticed_at   DATETIME(6) NOT NULL,
    state        VARCHAR(32) NOT NULL,
    PRIMARY KEY (consumer, part)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
