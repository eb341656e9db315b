package algorithm

// room is the highest level at which cost fits, in the counter's own fractions.
func (r *Rule) room(s *State, cost int64) level {
	room := level{r.Limit - cost, r.Spare}
	if room.part > 0 && s[den] != r.Den {
		room.part, _ = divide(r.Spare, s[den], 0, r.Den)
	}
	return room
}

func (r *Rule) tokenWait(s *State, now, cost int64) int64 {
	over := levelOf(s, now).minus(r.room(s, cost), s[den])
	if over == (level{}) {
		return 0
	}
	return divideUp(over.whole, s[den], over.part, s[num])
}

func (r *Rule) tokenRemaining(s *State, now int64) int64 {
	return r.room(s, 0).minus(levelOf(s, now), s[den]).whole
}
