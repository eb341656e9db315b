package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// Change is one difference between two policies, in words.
type Change struct {
	// Subject is a limit's name, or else names a setting, such as "exemption acme".
	Subject string `json:"subject"`
	// Kind is "added", "removed" or "changed".
	Kind string `json:"kind"`
	// Text describes the change, such as "60/min to 120/min, counters kept".
	Text string `json:"text"`
	// Budget is the limit's name if the limit is a budget whose usage the change resets.
	Budget string `json:"budget_afresh,omitempty"`
}

// String returns the subject and the text on one line.
func (c Change) String() string { return c.Subject + ": " + c.Text }

// limitChange is a limit that differs between two policies. old is nil for an added limit, and next
// is nil for a removed one.
type limitChange struct {
	old, next *Limit
	// facts has the old and the new value of each setting that differs.
	facts [][2]fact
}

// hasEffect reports whether a setting with any of the given effects has changed.
func (c *limitChange) hasEffect(on ...effect) bool {
	return slices.ContainsFunc(c.facts, func(f [2]fact) bool { return slices.Contains(on, f[0].effect) })
}

// limitChanges returns the limits that are added, changed or removed, matched by name.
func limitChanges(old, next *Policy) (changes []limitChange) {
	gone := map[string]*Limit{}
	for _, l := range old.AllLimits() {
		gone[l.Name] = l
	}
	for _, l := range next.AllLimits() {
		c := limitChange{old: gone[l.Name], next: l}
		delete(gone, l.Name)
		if c.old != nil {
			after := next.facts(l)
			for i, before := range old.facts(c.old) {
				if before != after[i] {
					c.facts = append(c.facts, [2]fact{before, after[i]})
				}
			}
		}
		if c.old == nil || c.facts != nil {
			changes = append(changes, c)
		}
	}
	for _, l := range old.AllLimits() {
		if gone[l.Name] != nil {
			changes = append(changes, limitChange{old: l})
		}
	}
	return changes
}

// Diff returns the differences in meaning between two policies, however their files are written.
// old is nil for a first policy. The result is never nil.
func Diff(old, next *Policy) []Change {
	old = cmp.Or(old, &Policy{ipv6Prefix: defaultIPv6Prefix})
	changes := []Change{}
	for _, c := range limitChangesWithUsage(old, next) {
		change := Change{Subject: Printable(cmp.Or(c.next, c.old).Name)}
		switch {
		case c.old == nil:
			change.Kind = "added"
			change.Text = "added, " + next.briefText(c.next)
		case c.next == nil:
			change.Kind = "removed"
			change.Text = "removed, was " + old.briefText(c.old)
			if c.resetsBudget {
				change.Text += "; under another name its counters start afresh"
			}
		default:
			change.Kind = "changed"
			change.Text = c.words()
		}
		if c.resetsBudget {
			change.Budget = c.old.Name
		}
		changes = append(changes, change)
	}
	settings := func(p *Policy) map[string]string {
		all := p.extractionFacts()
		all["lookup"] = p.lookupText()
		for _, name := range p.fromCaller {
			key := "attribute " + Printable(name)
			all[key] = strings.TrimSpace("from the caller " + all[key])
		}
		for _, x := range p.Exemptions {
			all["exemption "+Printable(x.Name)] = x.text()
		}
		return all
	}
	before := settings(old)
	after := settings(next)
	either := maps.Clone(before)
	maps.Copy(either, after)
	for _, key := range slices.Sorted(maps.Keys(either)) {
		a := before[key]
		b := after[key]
		switch {
		case a == b:
		case a == "":
			changes = append(changes, Change{Subject: key, Kind: "added", Text: "added, " + b})
		case b == "":
			changes = append(changes, Change{Subject: key, Kind: "removed", Text: "removed, was " + a})
		default:
			changes = append(changes, Change{Subject: key, Kind: "changed", Text: fromTo(a, b)})
		}
	}
	return changes
}

// briefText returns the limit's rate and its main settings on one line.
func (p *Policy) briefText(l *Limit) string {
	if l.implied {
		return "the default, " + l.rateText(l.Quota)
	}
	facts := p.facts(l)
	parts := []string{facts[0].text}
	for _, f := range facts[1:] {
		if f.text != "" && f.text != "requests" && f.text != "concurrency" && f.key != "description" {
			parts = append(parts, f.key+" "+f.text)
		}
	}
	return strings.Join(parts, ", ")
}

// unsetText returns the words for a limit's setting that is left at its default.
func unsetText(key string) string {
	switch key {
	case "shadow":
		return "off"
	case "default":
		return "no"
	case "in force":
		return "always"
	case "on_store_failure":
		return "local"
	case "accuracy":
		return "exact"
	case "if_missing":
		return "ip"
	case "timezone":
		return "UTC"
	case "burst", "hold", "max_wait":
		return "the default"
	}
	return "none"
}

// words describes each changed setting, and then whether the counters are kept.
func (c *usageChange) words() string {
	var parts []string
	for _, f := range c.facts {
		before, after := f[0], f[1]
		unset := unsetText(before.key)
		text := fromTo(cmp.Or(before.text, unset), cmp.Or(after.text, unset))
		if before.key != "rate" {
			text = before.key + " " + text
		}
		parts = append(parts, text)
	}
	if parts == nil {
		parts = []string{c.loss.why}
	}
	return strings.Join(append(parts, c.loss.String()), ", ")
}

// fromTo returns "a to b". It shortens long texts by leaving out the words that they share at
// either end, but never words that differ.
func fromTo(a, b string) string {
	const long, context = 30, 4
	from := strings.Fields(a)
	to := strings.Fields(b)
	if len(from)+len(to) > long {
		head := 0
		tail := 0
		shorter := min(len(from), len(to))
		for head < shorter && from[head] == to[head] {
			head++
		}
		for head+tail < shorter && from[len(from)-1-tail] == to[len(to)-1-tail] {
			tail++
		}
		head = max(head-context, 0)
		tail = max(tail-context, 0)
		cut := func(words []string) string {
			return textIf(head > 0, "… ") + strings.Join(words[head:len(words)-tail], " ") + textIf(tail > 0, " …")
		}
		a = cut(from)
		b = cut(to)
	}
	if len(from) > 2 || len(to) > 2 {
		return "(" + a + ") to (" + b + ")"
	}
	return a + " to " + b
}

// ReadsAlike reports whether both policies extract and normalise a request's attributes in the same
// way.
func ReadsAlike(a, b *Policy) bool { return maps.Equal(a.extractionFacts(), b.extractionFacts()) }
