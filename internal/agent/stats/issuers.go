package stats

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	issuersName    = "issuers"
	issuersInSlice = 100
	// never stands in for a count of limits that has not been saved or delivered at all.
	never = -1
)

// issuers tells the control plane how to read this node's IDs. Until it has heard, a run's
// identity is kept in a file, so that the next run can deliver it if this one dies.
type issuers struct {
	// own is nil for a recorder with no history.
	own          *engine.Issuer
	node, region string
	// dir is empty to keep nothing on disk.
	dir     string
	earlier []fleet.Issuer
	// An identity changes only by gaining unrecorded limits. These say how many of them are
	// in a slice, are in the file, and have reached the control plane.
	sealed, saved, delivered int
}

func openIssuers(options Options) issuers {
	s := issuers{node: options.Node, region: options.Region, sealed: never, saved: never, delivered: never}
	if !options.History {
		return s
	}
	s.own = engine.NewIssuer()
	if options.DataDir == "" {
		return s
	}
	s.dir = filepath.Join(options.DataDir, issuersName)
	entries, _ := os.ReadDir(s.dir) // there is none before the first file
	for _, entry := range entries {
		var earlier fleet.Issuer
		path := filepath.Join(s.dir, entry.Name())
		if content, err := os.ReadFile(
			path,
		); err == nil && json.Unmarshal(content, &earlier) == nil &&
			s.path(earlier) == path {
			s.earlier = append(s.earlier, earlier)
		}
	}
	return s
}

func (s *issuers) path(i fleet.Issuer) string {
	return filepath.Join(s.dir, fmt.Sprintf("%d.json", i.Number))
}

func (s *issuers) current() fleet.Issuer {
	return fleet.Issuer{Identity: s.own.Identity(), Node: s.node, Region: s.region}
}

// forSlice lists this run first. Every slice has it, in case the control plane has lost its
// database. isNews says that a slice is due even if the node has done nothing.
func (s *issuers) forSlice() (all []fleet.Issuer, isNews bool) {
	if s.own == nil {
		return nil, false
	}
	current := s.current()
	isNews = s.sealed < len(current.Unrecorded) || s.delivered != never && len(s.earlier) > 0
	s.sealed = len(current.Unrecorded)
	return append([]fleet.Issuer{current}, s.earlier[:min(len(s.earlier), issuersInSlice)]...), isNews
}

// save does nothing before the first slice, so that a start that fails leaves no file.
// After a failure the next call tries again.
func (s *issuers) save() {
	if s.dir == "" || s.sealed == never {
		return
	}
	current := s.current()
	if len(current.Unrecorded) <= max(s.saved, s.delivered) {
		return
	}
	content, _ := json.Marshal(current) // this type always encodes
	if atomicfile.Write(s.path(current), content) == nil {
		s.saved = len(current.Unrecorded)
	}
}

// noteDelivered takes what forSlice gave.
func (s *issuers) noteDelivered(all []fleet.Issuer) {
	for position, i := range all {
		if position == 0 {
			s.delivered = max(s.delivered, len(i.Unrecorded))
		}
		s.earlier = slices.DeleteFunc(s.earlier, func(earlier fleet.Issuer) bool { return earlier.Number == i.Number })
		if s.dir != "" && (position > 0 || s.saved != never && s.saved <= s.delivered) {
			_ = os.Remove(s.path(i)) // one that stays is sent again, which does no harm
		}
	}
	if s.saved <= s.delivered {
		s.saved = never
	}
}
