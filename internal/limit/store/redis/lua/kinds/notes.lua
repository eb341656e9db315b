-- A note is a short text with a version; see algorithm.Note. A decoded note is an array with these
-- slots, which are stored in the same order. Refunding a note changes nothing.
local NOTE_EXPIRES <const> = 1
local NOTE_VERSION <const> = 2
local NOTE_TEXT <const> = 3

makers[KIND_NOTE] = function()
  kinds[KIND_NOTE] = {
    decode = function(value)
      if value then
        local expires, version = unpackFields('<I7I7', value)
        if expires > now then
          return {expires, version, string.sub(value, 2 * NUMBER_SIZE + 1)}
        end
      end
      return {0, 0, ''}
    end,

    encode = function(note)
      local expires = note[NOTE_EXPIRES]
      return pack('<I7I7', expires, note[NOTE_VERSION]) .. note[NOTE_TEXT], expires
    end,

    wait = function(note, rule)
      return note[NOTE_VERSION] == rule.limit and 0 or NEVER
    end,

    take = function(note, rule)
      note[NOTE_EXPIRES] = now + rule.period
      note[NOTE_VERSION] = max(note[NOTE_VERSION] + 1, now)
      note[NOTE_TEXT] = rule.text
      return 0, 0, 0
    end,

    refund = function() end,

    -- Returns the version as what remains. If the charge did not fit, the note's text takes the
    -- place of the time until the reset.
    report = function(note, _, verdict)
      return note[NOTE_VERSION], verdict == NEVER and note[NOTE_TEXT] or 0
    end,
  }
end
