-- Offers of an account, with the SHA-256 of the inviter's link and of the second person's code.
CREATE TABLE evenkeel_invitations (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    name         TEXT NOT NULL UNIQUE,
    role         TEXT NOT NULL,
    link_digest  TEXT NOT NULL UNIQUE,
    invited_by   TEXT NOT NULL,
    confirmed_by TEXT,
    code_digest  TEXT,
    expires_at   TEXT NOT NULL
);

-- The users who came by an invitation with no second person, and the admin who held its link.
CREATE TABLE evenkeel_sponsors (
    name    TEXT NOT NULL PRIMARY KEY,
    sponsor TEXT NOT NULL
);

-- Those who lost the right to approve while another had it. Once there is a row, no admin acts alone again.
CREATE TABLE evenkeel_former_approvers (
    name TEXT NOT NULL PRIMARY KEY
);
