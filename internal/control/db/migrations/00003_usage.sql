-- Hours count from the epoch, and money is in billionths of its unit.

-- +goose Up
CREATE TABLE model_usage (
    hour        BIGINT NOT NULL,
    tenant      TEXT NOT NULL,
    model       TEXT NOT NULL,
    route       TEXT NOT NULL,
    upstream    TEXT NOT NULL,
    unit        TEXT NOT NULL,
    calls       BIGINT NOT NULL,
    estimated   BIGINT NOT NULL,
    input       BIGINT NOT NULL,
    cached      BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    output      BIGINT NOT NULL,
    money       BIGINT NOT NULL,
    PRIMARY KEY (hour, tenant, model, route, upstream, unit)
);

-- The last batch that was taken from each start of a node.
CREATE TABLE usage_sources (
    source TEXT PRIMARY KEY,
    number BIGINT NOT NULL,
    hour   BIGINT NOT NULL
);
