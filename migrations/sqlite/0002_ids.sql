-- Time-based ids are unique within a space, whose generators must all have its layout.
CREATE TABLE evenkeel_id_spaces (
    name   TEXT NOT NULL PRIMARY KEY,
    layout TEXT NOT NULL
);

-- The time that a worker number's latest holder may put in ids. Earlier holders stayed below it.
CREATE TABLE evenkeel_id_workers (
    space          TEXT NOT NULL,
    worker         INTEGER NOT NULL,
    holder         TEXT NOT NULL,
    reserved_from  TEXT NOT NULL,
    reserved_until TEXT NOT NULL,
    PRIMARY KEY (space, worker)
);

CREATE TABLE evenkeel_id_counters (
    name    TEXT NOT NULL PRIMARY KEY,
    next_id INTEGER NOT NULL
);
