-- Time-based ids are unique within a space, whose generators must all have its layout.
CREATE TABLE IF NOT EXISTS evenkeel_id_spaces (
    name   VARCHAR(255) NOT NULL PRIMARY KEY,
    layout VARCHAR(255) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The time that a worker number's latest holder may put in ids. Earlier holders stayed below it.
CREATE TABLE IF NOT EXISTS evenkeel_id_workers (
    space          VARCHAR(255) NOT NULL,
    worker         BIGINT NOT NULL,
    holder         VARCHAR(255) NOT NULL,
    reserved_from  DATETIME(6) NOT NULL,
    reserved_until DATETIME(6) NOT NULL,
    PRIMARY KEY (space, worker)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_id_counters (
    name    VARCHAR(255) NOT NULL PRIMARY KEY,
    next_id BIGINT NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
