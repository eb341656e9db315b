package stats

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/limit/decision"
)

const (
	issuersName        = "issuers"
	maxIssuersPerSlice = 100
	// never is the value of issuers.sealed, saved or delivered until that step has happened.
	never = -1
)

// issuers delivers the identities that the control plane needs to decode this node's denial IDs. A
// run's identity is kept in a file until it is delivered, so that the next run can deliver it if
// this run dies.
type issuers struct {
	// own is this run's issuer. It is nil if Options.History is false.
	own          *decision.Issuer
	node, region string
	// dir is empty if nothing is kept on disk.
	dir string
	// earlier holds the undelivered identities of earlier runs.
	earlier []fleet.Issuer
	// An identity changes only when its Unrecorded list grows, so the length of that list serves as
	// its revision. These fields hold the revision that was last put in a slice, saved to the file,
	// and delivered.
	sealed, saved, delivered int
}

func openIssuers(options Options) issuers {
	s := issuers{node: options.Node, region: options.Region, sealed: never, saved: never, delivered: never}
	if !options.History {
		return s
	}
	s.own = decision.NewIssuer()
	if options.DataDir == "" {
		return s
	}
	s.dir = filepath.Join(options.DataDir, issuersName)
	entries, _ := os.ReadDir(s.dir) // The folder does not exist until a file is written.
	for _, entry := range entries {
		var earlier fleet.Issuer
		path := filepath.Join(s.dir, entry.Name())
		content, err := os.ReadFile(path)
		if err == nil && json.Unmarshal(content, &earlier) == nil && s.path(earlier) == path {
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

// forSlice returns the identities for the next slice, with this run's first. Every slice has this
// run's identity, in case the control plane has lost its database. isNews is true if a slice should
// be sent even when the node has been idle.
func (s *issuers) forSlice() (all []fleet.Issuer, isNews bool) {
	if s.own == nil {
		return nil, false
	}
	current := s.current()
	isNews = s.sealed < len(current.Unrecorded) || s.delivered != never && len(s.earlier) > 0
	s.sealed = len(current.Unrecorded)
	return append([]fleet.Issuer{current}, s.earlier[:min(len(s.earlier), maxIssuersPerSlice)]...), isNews
}

// save writes this run's identity to its file, unless that revision is already saved or delivered.
// It does nothing before the first slice, so that a failed start leaves no file. After a failure,
// the next call tries again.
func (s *issuers) save() {
	if s.dir == "" || s.sealed == never {
		return
	}
	current := s.current()
	if len(current.Unrecorded) <= max(s.saved, s.delivered) {
		return
	}
	content, _ := json.Marshal(current) // An Issuer always encodes.
	if atomicfile.Write(s.path(current), content) == nil {
		s.saved = len(current.Unrecorded)
	}
}

// noteDelivered records that the control plane has the identities that forSlice returned, and
// removes the files that are no longer needed.
func (s *issuers) noteDelivered(all []fleet.Issuer) {
	for position, i := range all {
		if position == 0 {
			s.delivered = max(s.delivered, len(i.Unrecorded))
		}
		s.earlier = slices.DeleteFunc(s.earlier, func(earlier fleet.Issuer) bool { return earlier.Number == i.Number })
		if s.dir != "" && (position > 0 || s.saved != never && s.saved <= s.delivered) {
			_ = os.Remove(s.path(i)) // A leftover file is sent again, which does no harm.
		}
	}
	if s.saved <= s.delivered {
		s.saved = never
	}
}
