-- Work that falls due.
CREATE TABLE IF NOT EXISTS evenkeel_due (
    queue         VARCHAR(255) NOT NULL,
    subject       VARCHAR(255) NOT NULL,
    due_at        DATETIME(6) NOT NULL,
    attempts      BIGINT NOT NULL DEFAULT 0,
    -- Raised when it is asked for again, so that a worker who began earlier does not finish it.
    requests      BIGINT NOT NULL DEFAULT 0,
    claim         BIGINT,
    claimed_until DATETIME(6),
    PRIMARY KEY (queue, subject),
    INDEX by_time (queue, due_at, subject)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS evenkeel_users (
    name          VARCHAR(255) NOT NULL PRIMARY KEY,
    role          VARCHAR(64) NOT NULL,
    password_hash LONGTEXT,
    created_at    DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- API tokens, browser sessions and one-time links, by their SHA-256.
CREATE TABLE IF NOT EXISTS evenkeel_tokens (
    digest     VARCHAR(64) NOT NULL PRIMARY KEY,
    purpose    VARCHAR(64) NOT NULL,
    user_name  VARCHAR(255),
    created_at DATETIME(6) NOT NULL,
    expires_at DATETIME(6),
    INDEX by_user (user_name)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Recent failures to sign in, by the SHA-256 of the name that was tried.
CREATE TABLE IF NOT EXISTS evenkeel_throttles (
    digest       VARCHAR(64) NOT NULL PRIMARY KEY,
    failures     BIGINT NOT NULL,
    locked_until DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- What people did. Only the grants keep it append-only: creating a trigger would need SUPER.
CREATE TABLE IF NOT EXISTS evenkeel_audit (
    id           BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    at           DATETIME(6) NOT NULL,
    actor        VARCHAR(255) NOT NULL,
    action       VARCHAR(64) NOT NULL,
    subject      VARCHAR(255) NOT NULL,
    reason       LONGTEXT,
    state_before LONGTEXT,
    state_after  LONGTEXT,
    INDEX by_actor (actor, id),
    INDEX by_action (action, id),
    INDEX by_subject (subject, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The latest alert about each subject.
CREATE TABLE IF NOT EXISTS evenkeel_alerts (
    subject   VARCHAR(255) NOT NULL PRIMARY KEY,
    kind      VARCHAR(64) NOT NULL,
    job       VARCHAR(255) NOT NULL,
    message   LONGTEXT NOT NULL,
    raised_at DATETIME(6) NOT NULL,
    sent_at   DATETIME(6),
    INDEX by_time (raised_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The processes that are running, as they report themselves.
CREATE TABLE IF NOT EXISTS evenkeel_instances (
    name       VARCHAR(255) NOT NULL PRIMARY KEY,
    version    VARCHAR(64) NOT NULL,
    services   LONGTEXT NOT NULL,
    started_at DATETIME(6) NOT NULL,
    seen_at    DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The measures that the charts show, once a minute.
CREATE TABLE IF NOT EXISTS evenkeel_samples (
    minute   BIGINT NOT NULL PRIMARY KEY,
    measures LONGTEXT NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The relays and consumers that a person has paused.
CREATE TABLE IF NOT EXISTS evenkeel_pauses (
    service   VARCHAR(255) NOT NULL PRIMARY KEY,
    actor     VARCHAR(255) NOT NULL,
    paused_at DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
