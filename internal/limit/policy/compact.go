package policy

import (
	"fmt"
	"strings"

	"github.com/weirhq/weir/internal/limit/store"
)

// compact replaces the limits with copies whose hot data lies in a few dense arrays, and shares the
// data that they have in common. Parsing leaves that data scattered over the heap, where a large
// policy pays a cache miss for every pointer.
func compact(limits []*Limit) {
	type packed struct {
		table store.Table
		Limit
	}
	var (
		all      = make([]packed, len(limits))
		quotas   = map[Quota]*Quota{}
		pers     = map[string][]attribute{}
		text     strings.Builder
		matches  []condition
		patterns []pattern
		pieces   []piece
	)
	keep := func(s string) string {
		text.WriteString(s)
		return text.String()[text.Len()-len(s):]
	}
	for i, l := range limits {
		all[i] = packed{*l.Table, *l}
		l = &all[i].Limit
		limits[i] = l
		l.Table = &all[i].table
		l.Name = keep(l.Name)
		l.Quota = intern(quotas, *l.Quota, l.Quota)
		l.per = intern(pers, fmt.Sprint(l.per), l.per)
		l.match = appendToBlock(&matches, l.match)
		for j := range l.match {
			c := &l.match[j]
			c.only = keep(c.only)
			c.others = appendToBlock(&patterns, c.others)
			for k := range c.others {
				p := &c.others[k]
				p.text = keep(p.text)
				p.pieces = appendToBlock(&pieces, p.pieces)
				for n := range p.pieces {
					p.pieces[n].text = keep(p.pieces[n].text)
				}
			}
		}
	}
}

// intern returns the first value that was given for the key.
func intern[K comparable, V any](known map[K]V, key K, value V) V {
	if _, ok := known[key]; !ok {
		known[key] = value
	}
	return known[key]
}

// appendToBlock copies items to the end of a block and returns the copy. It starts a larger block
// if this one is full.
func appendToBlock[T any](block *[]T, items []T) []T {
	if len(items) == 0 {
		return items
	}
	if len(*block)+len(items) > cap(*block) {
		*block = make([]T, 0, 2*cap(*block)+len(items))
	}
	from := len(*block)
	*block = append(*block, items...)
	return (*block)[from:len(*block):len(*block)]
}
