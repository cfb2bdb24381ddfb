-- Time-based ids are unique within a space, whose generators must all have its layout.
CREATE TABLE evenkeel_id_spaces (
    name   text PRIMARY KEY,
    layout text NOT NULL
);

-- The time that a worker number's latest holder may put in ids. Earlier holders stayed below it.
CREATE TABLE evenkeel_id_workers (
    space          text NOT NULL,
    worker         bigint NOT NULL,
    holder         text NOT NULL,
    reserved_from  timestamptz NOT NULL,
    reserved_until timestamptz NOT NULL,
    PRIMARY KEY (space, worker)
);

CREATE TABLE evenkeel_id_counters (
    name    text PRIMARY KEY,
    next_id bigint NOT NULL
);
