-- A row has what it takes to read the ids of one run of a node. Its number is random, so two runs may share one.
-- +goose Up
CREATE TABLE issuers (
    number  BIGINT NOT NULL,
    secret  TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    issuer  TEXT NOT NULL,
    PRIMARY KEY (number, secret)
);
