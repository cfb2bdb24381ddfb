-- A ULID: the millisecond, and a 64-bit hash of a random number, which is far cheaper than `gen_random_uuid`.
-- The microsecond and the process are mixed in, since a writer may have seeded `random`.
CREATE FUNCTION evenkeel_ulid() RETURNS text LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    epoch CONSTANT float8 := date_part('epoch', clock_timestamp());
    ms bigint := floor(epoch * 1000);
    id text := upper(lpad(to_hex(hashfloat8extended(random(), hashfloat8extended(epoch, pg_backend_pid()))), 16, '0') COLLATE "C");
BEGIN
    FOR digit IN 1..10 LOOP
        id := substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', (ms & 31)::int + 1, 1) || id;
        ms := ms >> 5;
    END LOOP;
    RETURN id;
END
$$;

-- The partition that takes new rows. Every writer reads it.
CREATE SEQUENCE evenkeel_outbox_slot MINVALUE 0 MAXVALUE 3;
GRANT SELECT ON evenkeel_outbox_slot TO PUBLIC;

-- The log. No row is ever updated; retention empties the partitions in turn.
CREATE TABLE evenkeel_outbox (
    seq          bigint GENERATED ALWAYS AS IDENTITY (SEQUENCE NAME evenkeel_outbox_seq CACHE 1),
    txid         xid8 NOT NULL DEFAULT pg_current_xact_id(),
    slot         bigint NOT NULL DEFAULT coalesce(pg_sequence_last_value('evenkeel_outbox_slot'), 0),
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    deliver_at   timestamptz,
    replay_of    bigint,
    id           text COLLATE "C" NOT NULL DEFAULT evenkeel_ulid(),
    topic        text COLLATE "C" NOT NULL,
    message_key  text COLLATE "C",
    event_type   text,
    content_type text,
    headers      jsonb,
    payload      bytea
) PARTITION BY LIST (slot);
CREATE TABLE evenkeel_outbox_0 PARTITION OF evenkeel_outbox FOR VALUES IN (0);
CREATE TABLE evenkeel_outbox_1 PARTITION OF evenkeel_outbox FOR VALUES IN (1);
CREATE TABLE evenkeel_outbox_2 PARTITION OF evenkeel_outbox FOR VALUES IN (2);
CREATE TABLE evenkeel_outbox_3 PARTITION OF evenkeel_outbox FOR VALUES IN (3);
CREATE INDEX ON evenkeel_outbox (seq);
CREATE INDEX ON evenkeel_outbox (txid, seq);
CREATE INDEX ON evenkeel_outbox (id);
CREATE INDEX ON evenkeel_outbox (message_key);
CREATE INDEX ON evenkeel_outbox (seq) WHERE deliver_at IS NOT NULL;

-- One row. `written_as` matches the row's own `xmin` and `tableoid` until it is restored from a dump.
CREATE TABLE evenkeel_log (
    source     text PRIMARY KEY,
    written_as text NOT NULL
);
INSERT INTO evenkeel_log VALUES (
    'evenkeel:' || left(md5(gen_random_uuid()::text), 12),
    pg_current_xact_id()::xid::text || '/' || 'evenkeel_log'::regclass::oid
);

-- A subscription has passed the rows up to `floor_seq`, those of the `done` snapshot,
-- and those of the `open` snapshot up to `last_seq`.
CREATE TABLE evenkeel_subscriptions (
    name          text PRIMARY KEY,
    publisher     text NOT NULL,
    floor_seq     bigint NOT NULL DEFAULT 0,
    done_snapshot pg_snapshot NOT NULL DEFAULT '1:1:',
    done_seq      bigint NOT NULL DEFAULT 0,
    open_snapshot pg_snapshot NOT NULL DEFAULT '1:1:',
    open_seq      bigint NOT NULL DEFAULT 0,
    last_seq      bigint NOT NULL DEFAULT 0,
    written_as    text
);

CREATE TABLE evenkeel_leases (
    name       text PRIMARY KEY,
    holder     text NOT NULL,
    epoch      bigint NOT NULL,
    expires_at timestamptz NOT NULL
);

-- Messages set aside by a relay or a consumer: failed, waiting behind a failure, or scheduled.
CREATE TABLE evenkeel_held (
    place        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    side         text NOT NULL,
    owner        text NOT NULL,
    key_hash     bigint,
    log_seq      bigint,
    state        text NOT NULL,
    due_at       timestamptz,
    attempts     bigint NOT NULL DEFAULT 0,
    error        text,
    history      text,
    size         bigint NOT NULL,
    id           text COLLATE "C" NOT NULL,
    source       text NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    message_key  bytea,
    event_type   text,
    content_type text,
    headers      text,
    payload      bytea,
    created_at   timestamptz NOT NULL,
    UNIQUE (log_seq, owner)
);
CREATE INDEX ON evenkeel_held (key_hash, state, place);
CREATE INDEX ON evenkeel_held (state, due_at, place);
CREATE INDEX ON evenkeel_held USING hash (id);

CREATE TABLE evenkeel_held_keys (
    key_hash bigint PRIMARY KEY,
    side     text NOT NULL,
    owner    text NOT NULL,
    part     text NOT NULL,
    due_at   timestamptz,
    claimed  bigint NOT NULL DEFAULT 0,
    suspect  bigint NOT NULL DEFAULT 0,
    started  bigint
);
CREATE INDEX ON evenkeel_held_keys (side, owner, due_at);

CREATE TABLE evenkeel_consumers (
    name            text PRIMARY KEY,
    forgotten_until timestamptz
);

CREATE TABLE evenkeel_inbox (
    received_at timestamptz NOT NULL DEFAULT now(),
    batch       bigint NOT NULL,
    id          text COLLATE "C" NOT NULL,
    consumer    text COLLATE "C" NOT NULL,
    source      text COLLATE "C" NOT NULL,
    PRIMARY KEY (id, consumer, source)
);
CREATE INDEX ON evenkeel_inbox (consumer, received_at);

-- `epoch` is in a unique key so that changing it waits for handlers' key-share locks, and moving the offset does not.
CREATE TABLE evenkeel_offsets (
    consumer       text NOT NULL,
    part           text COLLATE "C" NOT NULL,
    epoch          bigint NOT NULL DEFAULT 0,
    holder         text,
    next_offset    bigint,
    latest_stamp   bigint NOT NULL DEFAULT 0,
    unclean_starts bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (consumer, part),
    UNIQUE (consumer, part, epoch)
);

CREATE TABLE evenkeel_requests (
    key_digest     text COLLATE "C" PRIMARY KEY,
    request_digest text NOT NULL,
    result         text,
    expires_at     timestamptz NOT NULL
);
CREATE INDEX ON evenkeel_requests (expires_at);

-- The log, with `passed` = 1 where every subscription has read the row.
CREATE VIEW evenkeel_logged AS
SELECT o.seq, o.slot, o.id, o.topic, o.message_key, o.event_type, o.created_at, o.deliver_at, o.replay_of,
       (EXISTS (SELECT FROM evenkeel_subscriptions) AND NOT EXISTS (
           SELECT FROM evenkeel_subscriptions s
           WHERE NOT (o.seq <= s.floor_seq
                   OR o.seq <= s.done_seq AND pg_visible_in_snapshot(o.txid, s.done_snapshot)
                   OR o.seq <= s.last_seq AND pg_visible_in_snapshot(o.txid, s.open_snapshot))
       ))::int AS passed
FROM evenkeel_outbox o;

CREATE VIEW evenkeel_messages AS
SELECT id, topic, message_key,
       CASE WHEN passed = 1 THEN 'published' WHEN deliver_at > created_at THEN 'scheduled' ELSE 'pending' END AS status,
       NULL AS error, created_at, seq
FROM evenkeel_logged l
WHERE replay_of IS NULL AND NOT EXISTS (SELECT FROM evenkeel_held h WHERE h.log_seq = l.seq)
UNION ALL
-- Only a relay's keys are sure to be text, and a caller's filter may run before ours.
SELECT id, topic, CASE WHEN side = 'relay' THEN convert_from(message_key, 'UTF8') END,
       CASE WHEN state IN ('retrying', 'parked') THEN 'failed' ELSE state END,
       error, created_at, log_seq
FROM evenkeel_held
WHERE side = 'relay' AND state <> 'appended';
