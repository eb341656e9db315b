-- acknowledged names, as JSON, the budgets that the version is allowed to start afresh.
-- +goose Up
ALTER TABLE standings ADD COLUMN acknowledged TEXT NOT NULL DEFAULT 'null';
