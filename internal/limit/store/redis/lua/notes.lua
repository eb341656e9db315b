-- A note is {expires, version, text}. One that does not fit reports its text in
-- place of a reset.
makers[7] = function()
  kinds[7] = {
    decode = function(value)
      if value then
        local expires, version = unpackFields('<I7I7', value)
        if expires > now then return {expires, version, string.sub(value, 15)} end
      end
      return {0, 0, ''}
    end,

    encode = function(note)
      return pack('<I7I7', note[1], note[2]) .. note[3], note[1]
    end,

    wait = function(note, rule)
      return note[2] == rule.limit and 0 or NEVER
    end,

    take = function(note, rule)
      note[1], note[2], note[3] = now + rule.period, max(note[2] + 1, now), rule.text
      return 0, 0, 0
    end,

    report = function(note, _, verdict)
      return note[2], verdict == NEVER and note[3] or 0
    end,
  }
end
