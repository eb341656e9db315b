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
	// never is the value of issuers.queued, saved or delivered until that step has happened.
	never = -1
)

// issuers tracks the identities that the control plane needs to decode this node's denial IDs. Each
// process has its own identity, which is kept in a file until it is delivered, so that the next
// process can deliver it after a crash.
type issuers struct {
	// own issues this process's denial IDs. It is nil if Options.History is false.
	own          *decision.Issuer
	node, region string
	// dir is empty if nothing is kept on disk.
	dir string
	// earlier holds the undelivered identities of the node's earlier processes.
	earlier []fleet.Issuer
	// An identity changes only when its Unrecorded list grows, so the length of that list serves as
	// its revision. These fields hold the revision that was last put in an activity report, saved
	// to the file, and delivered.
	queued, saved, delivered int
}

func openIssuers(options Options) issuers {
	s := issuers{node: options.Node, region: options.Region, queued: never, saved: never, delivered: never}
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

// forSlice returns the identities that decode denial IDs, for the next activity report (a
// fleet.Slice). This process's identity comes first, and is in every report, in case the control
// plane has lost its database. mustSend is true if the report is needed even when the node is idle.
func (s *issuers) forSlice() (all []fleet.Issuer, mustSend bool) {
	if s.own == nil {
		return nil, false
	}
	current := s.current()
	mustSend = s.queued < len(current.Unrecorded) || s.delivered != never && len(s.earlier) > 0
	s.queued = len(current.Unrecorded)
	return append([]fleet.Issuer{current}, s.earlier[:min(len(s.earlier), maxIssuersPerSlice)]...), mustSend
}

// save writes this process's identity to its file, unless that revision is already saved or
// delivered. It does nothing before the first activity report, so that a failed start leaves no
// file. After a failure, the next call tries again.
func (s *issuers) save() {
	if s.dir == "" || s.queued == never {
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
