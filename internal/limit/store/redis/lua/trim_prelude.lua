-- This file begins the trim script, in place of prelude.lua. The files in kinds/ follow it.

local call, unpackFields = redis.call, struct.unpack

-- The trim script never runs a maker.
local makers = {}

-- Each rate algorithm whose counter is a field of a hash registers gauges[KIND], a function of
-- (value, period, now). It takes a stored value that has not expired, and returns an upper bound
-- on the amount in use.
local gauges = {}
