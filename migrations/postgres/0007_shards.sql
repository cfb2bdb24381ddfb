-- A key's bucket, as in `evenkeel_store::Bucket`. It may stand in an index or a generated column.
CREATE FUNCTION evenkeel_bucket(key text) RETURNS integer LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE AS $$
    SELECT ('x' || encode(substr(sha256(convert_to(key, 'UTF8')), 1, 2), 'hex'))::bit(16)::integer % 1024
$$;

-- One row, if this database is a shard. `founders` is set until every shard has its first buckets.
CREATE TABLE evenkeel_shard (
    one      bigint PRIMARY KEY CHECK (one = 1),
    name     text NOT NULL,
    founders text
);

-- The buckets that this shard has or had. `fence` is in a unique key so that changing it waits for writers'
-- key-share locks, and changing the state does not.
CREATE TABLE evenkeel_buckets (
    bucket  bigint PRIMARY KEY,
    state   text NOT NULL,
    peer    text,
    fence   bigint NOT NULL DEFAULT 0,
    details text,
    UNIQUE (bucket, fence)
);

-- The buckets whose new messages wait for the older ones that another shard still has.
CREATE TABLE evenkeel_gates (
    bucket bigint PRIMARY KEY,
    shard  text NOT NULL
);

-- The lightest load among the instances that would like to lead this shard's relay.
CREATE TABLE evenkeel_bids (
    subscription text PRIMARY KEY,
    leads        bigint NOT NULL,
    expires_at   timestamptz NOT NULL
);

-- One row. A replica that shows a beat has all that was committed before it.
CREATE TABLE evenkeel_heartbeat (
    one     bigint PRIMARY KEY CHECK (one = 1),
    beat_at timestamptz NOT NULL
);
INSERT INTO evenkeel_heartbeat VALUES (1, now());
