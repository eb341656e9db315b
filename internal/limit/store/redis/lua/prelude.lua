-- This file begins every script but trim.lua and locality.lua. Each file in scripts/ is a script, and
-- script.go replaces its lines of the form `include 'NAME'` by the files of this folder. The scripts
-- repeat the arithmetic of the Go package algorithm, whose comments give the reasons. Every number
-- is an integer below 2^53, and times are in microseconds.
--
-- Redis runs a script from its first line in each call, and so creates every function anew. A
-- function is therefore defined only in the branch that needs it.
--
-- A name in capitals, but for KEYS and ARGV, is a constant that script.go replaces by its value,
-- so a constant costs nothing at run time. It comes from goConstants in script.go, or from a line
-- of the form `local NAME <const> = VALUE` in any of these files.
--
-- In the formats of struct.pack, each I7 is a little-endian number of NUMBER_SIZE bytes.

local call, pack, unpackFields = redis.call, struct.pack, struct.unpack
local unpack = unpack

-- request.go describes the arguments.
local ARGUMENT_INPUT <const> = 1
local ARGUMENT_FULL <const> = 2
local ARGUMENT_EXTRA <const> = 3

local INPUT_NOW <const> = 1
local INPUT_SLACK <const> = 2
local INPUT_KEYS <const> = 3
local INPUT_FIRST_STEP <const> = 4
local INPUT_FIRST_GROUP <const> = 5
local INPUT_HAS_OTHERS <const> = 6

-- Loose values are quicker to decode than an array, but Lua can return only so many.
local input = {cmsgpack.unpack(ARGV[ARGUMENT_INPUT])}
if #input == 1 then input = input[1] end

local now, slack, keys = input[INPUT_NOW], input[INPUT_SLACK], input[INPUT_KEYS] or KEYS
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end
