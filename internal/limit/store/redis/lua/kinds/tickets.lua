-- A ticket's record is a field of a hash. Decoded, it is an array with these slots, which are
-- stored in the same order. RECORD_FINISHED is 0 or 1, in one byte. RECORD_RECEIPTS is a string
-- with one packed receipt (at, cost, mark, refunded) for each charge.
local RECORD_EXPIRES <const> = 1
local RECORD_FINISHED <const> = 2
local RECORD_RECEIPTS <const> = 3

local RECORD_HEAD <const> = '<I7B'
local RECORD_HEAD_SIZE <const> = NUMBER_SIZE + 1
local RECEIPT <const> = '<I7I7I7I7'

makers[KIND_TICKET_RECORD] = function()
  kinds[KIND_TICKET_RECORD] = {
    decode = function(value)
      if not value then return {0, 0, ''} end
      local expires, finished = unpackFields(RECORD_HEAD, value)
      return {expires, finished, string.sub(value, RECORD_HEAD_SIZE + 1)}
    end,

    encode = function(record)
      local expires = record[RECORD_EXPIRES]
      return pack(RECORD_HEAD, expires, record[RECORD_FINISHED]) .. record[RECORD_RECEIPTS], expires
    end,
  }
end
