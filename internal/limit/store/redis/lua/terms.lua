-- This file loads the terms of plain.lua's charge at position j.
terms = input[j + 1]
capacity, amount = input[terms], input[terms + TERMS_AMOUNT]
den, num = input[terms + TERMS_DEN], input[terms + TERMS_NUM]
if den > 0 then
  ends = false
elseif input[terms + TERMS_PERIOD] > 0 then
  local period = input[terms + TERMS_PERIOD]
  ends = now - now % period + period
else
  ends = input[terms + TERMS_END]
  if now < input[terms + TERMS_FROM] or now >= ends then ends = 0 end
end
