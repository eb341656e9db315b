-- Spans and their starts are in seconds, and other times in microseconds.
-- +goose Up
CREATE TABLE points (
    span     BIGINT NOT NULL,
    start    BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    denied   BIGINT NOT NULL,
    degraded BIGINT NOT NULL,
    errors   BIGINT NOT NULL,
    PRIMARY KEY (span, start)
);

CREATE TABLE periods (
    start BIGINT NOT NULL,
    span  BIGINT NOT NULL,
    sums  TEXT NOT NULL,
    PRIMARY KEY (start, span)
);

-- A row has one report's denials. Its place counts the bytes of all rows up to its end.
CREATE TABLE denials (
    place    BIGINT PRIMARY KEY,
    node     BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at  BIGINT NOT NULL,
    taken_at BIGINT NOT NULL,
    records  TEXT NOT NULL
);
CREATE INDEX denials_by_node ON denials (node, last_at, first_at);
CREATE INDEX denials_by_age ON denials (taken_at);

CREATE TABLE wrong_denials (
    id        TEXT PRIMARY KEY,
    denied_at BIGINT NOT NULL,
    row_key   TEXT NOT NULL,
    mark      TEXT NOT NULL
);

CREATE TABLE burns (
    run      TEXT NOT NULL,
    start    BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    extra    BIGINT NOT NULL,
    PRIMARY KEY (run, start)
);

-- slice is the number of the last one that was taken.
ALTER TABLE nodes ADD COLUMN slice BIGINT NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD COLUMN detail TEXT;

CREATE INDEX audit_by_subject ON audit (subject);
