-- Times are microseconds since the epoch, and 0 for none.

-- +goose Up
CREATE TABLE plane (
    id   BIGINT PRIMARY KEY CHECK (id = 1),
    head TEXT NOT NULL
);

CREATE TABLE versions (
    number       BIGINT PRIMARY KEY,
    base         BIGINT NOT NULL,
    author       TEXT NOT NULL,
    owner        TEXT NOT NULL,
    reason       TEXT NOT NULL,
    created_at   BIGINT NOT NULL,
    effective_at BIGINT NOT NULL,
    digest       TEXT NOT NULL,
    changes      TEXT NOT NULL,
    document     TEXT NOT NULL
);

CREATE TABLE standings (
    version BIGINT PRIMARY KEY REFERENCES versions (number),
    review  TEXT NOT NULL,
    past    TEXT NOT NULL
);

CREATE TABLE exemptions (
    id         BIGINT PRIMARY KEY,
    state      TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    uses       BIGINT NOT NULL,
    terms      TEXT NOT NULL,
    review     TEXT NOT NULL
);

-- A removed row stays, with null cells, for the nodes that have yet to hear of it.
CREATE TABLE table_rows (
    table_name TEXT NOT NULL,
    row_key    TEXT NOT NULL,
    cells      TEXT,
    revision   BIGINT NOT NULL,
    PRIMARY KEY (table_name, row_key)
);
CREATE INDEX table_rows_by_revision ON table_rows (revision);

CREATE TABLE tokens (
    digest     TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    role       TEXT NOT NULL,
    created_by TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT NOT NULL
);

CREATE TABLE audit (
    seq      BIGINT PRIMARY KEY,
    at       BIGINT NOT NULL,
    actor    TEXT NOT NULL,
    action   TEXT NOT NULL,
    subject  TEXT NOT NULL,
    node     TEXT NOT NULL,
    details  TEXT NOT NULL,
    hash     TEXT NOT NULL,
    event_id TEXT UNIQUE
);

CREATE TABLE nodes (
    instance TEXT PRIMARY KEY,
    seen_at  BIGINT NOT NULL,
    status   TEXT NOT NULL
);

CREATE TABLE comparisons (
    run      TEXT NOT NULL,
    instance TEXT NOT NULL,
    counts   TEXT NOT NULL,
    PRIMARY KEY (run, instance)
);
