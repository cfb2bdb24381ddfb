-- Offers of an account, with the SHA-256 of the inviter's link and of the second person's code.
CREATE TABLE IF NOT EXISTS evenkeel_invitations (
    id           BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    name         VARCHAR(255) NOT NULL UNIQUE,
    role         VARCHAR(64) NOT NULL,
    link_digest  VARCHAR(64) NOT NULL UNIQUE,
    invited_by   VARCHAR(255) NOT NULL,
    confirmed_by VARCHAR(255),
    code_digest  VARCHAR(64),
    expires_at   DATETIME(6) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- The users who came by an invitation with no second person, and the admin who held its link.
CREATE TABLE IF NOT EXISTS evenkeel_sponsors (
    name    VARCHAR(255) NOT NULL PRIMARY KEY,
    sponsor VARCHAR(255) NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- Those who lost the right to approve while another had it. Once there is a row, no admin acts alone again.
CREATE TABLE IF NOT EXISTS evenkeel_former_approvers (
    name VARCHAR(255) NOT NULL PRIMARY KEY
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
