-- A ticket's record is {expires, finished, receipts}: a field of a hash, with a
-- receipt (at, cost, mark, refunded) for each charge.
local RECEIPT, RECEIPT_SIZE = '<I7I7I7I7', 28

makers[8] = function()
  kinds[8] = {
    decode = function(value)
      if not value then return {0, 0, ''} end
      local expires, finished = unpackFields('<I7B', value)
      return {expires, finished, string.sub(value, 9)}
    end,

    encode = function(record)
      return pack('<I7B', record[1], record[2]) .. record[3], record[1]
    end,
  }
end
