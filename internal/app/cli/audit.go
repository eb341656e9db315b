package cli

import (
	"cmp"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/base/csvutil"
	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/control/audit"
)

func addFilterFlags(f *pflag.FlagSet, filter *control.Filter) {
	f.StringVar(&filter.Actor, "actor", "", "only entries by the token with this `name`")
	f.StringVar(&filter.Action, "action", "", "only actions that contain this `text`, such as bypass or store")
	f.StringVar(&filter.Subject, "subject", "", "only entries about this `subject`, such as 'version 7'")
	f.StringVar(&filter.Node, "node", "", "only entries reported by the node with this `name`")
	f.Var(timeFlag{&filter.Since, -1}, "since", "start at this time, or this long ago, such as 2026-01-01 or 24h")
	f.Var(timeFlag{&filter.Until, -1}, "until", "end before this time, or this long ago")
}

// auditPage fetches one page of the audit log.
func (s *invocation) auditPage(f control.Filter) (control.AuditPage, error) {
	query := url.Values{
		"actor": {f.Actor}, "action": {f.Action}, "subject": {f.Subject}, "node": {f.Node},
		"after": {fmt.Sprint(f.After)}, "latest": {fmt.Sprint(f.Latest)}, "limit": {fmt.Sprint(f.Most)},
	}
	setSpan(query, f.Since, f.Until)
	return get[control.AuditPage](s, "/v1/audit?"+query.Encode())
}

// setSpan adds the parameters since and until to a query, unless they are zero.
func setSpan(query url.Values, since, until time.Time) {
	for name, t := range map[string]time.Time{"since": since, "until": until} {
		if !t.IsZero() {
			query.Set(name, t.Format(time.RFC3339Nano))
		}
	}
}

// eachEntry calls take for every audit entry that the filter selects, oldest first. It fetches them
// page by page, and returns the end of the log's hash chain as of the last page.
func (s *invocation) eachEntry(f control.Filter, take func(audit.Entry) error) (audit.Head, error) {
	f.Most = 1000
	for {
		page, err := s.auditPage(f)
		if err != nil {
			return page.Head, err
		}
		for _, e := range page.Entries {
			if err := take(e); err != nil {
				return page.Head, err
			}
			f.After = e.Seq
		}
		if len(page.Entries) < f.Most {
			return page.Head, nil
		}
	}
}

func (a *app) auditCommand() *cobra.Command {
	filter := control.Filter{Latest: true}
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Show the audit log's latest entries, export the log, or verify it",
		Args:  cobra.NoArgs,
		Example: "  weir audit --since 24h --action bypass\n" +
			"  weir audit export > audit.jsonl\n" +
			"  weir audit verify",
	}
	addFilterFlags(cmd.Flags(), &filter)
	cmd.Flags().IntVar(&filter.Most, "max", 100, "the most entries to show, up to 1000")
	cmd.AddCommand(a.exportCommand(), a.verifyCommand())
	return a.withAdmin(cmd, func(s *invocation) error {
		page, err := s.auditPage(filter)
		return s.show(page, err, func() {
			rows := rowsOf(page.Entries, func(e audit.Entry) []any {
				if e.Node != "" {
					e.Actor += " on " + e.Node
				}
				return []any{e.Seq, e.Time, e.Actor, e.Action, cmp.Or(e.Subject, "-"), describeDetails(e.Details)}
			})
			s.table("no entries", "SEQ\tTIME\tBY\tACTION\tSUBJECT\tDETAILS", rows)
		})
	})
}

// describeDetails formats an audit entry's details as NAME=VALUE pairs, with the reason first. It
// cuts long values, which --json shows in full.
func describeDetails(raw json.RawMessage) string {
	const longest = 100
	var details map[string]json.RawMessage
	if json.Unmarshal(raw, &details) != nil {
		return string(raw)
	}
	var words []string
	for _, key := range slices.Sorted(maps.Keys(details)) {
		var value any
		var text strings.Builder
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		if key == "digest" || json.Unmarshal(details[key], &value) != nil || encoder.Encode(value) != nil {
			continue
		}
		word := key + "=" + strings.TrimSpace(text.String())
		if utf8.RuneCountInString(word) > longest {
			word = fmt.Sprintf("%.*s…", longest, word)
		}
		if key == "reason" {
			words = slices.Insert(words, 0, word)
		} else {
			words = append(words, word)
		}
	}
	return strings.Join(words, " ")
}

func (a *app) exportCommand() *cobra.Command {
	var filter control.Filter
	format := "jsonl"
	cmd := &cobra.Command{
		Use:     "export",
		Short:   "Print all audit entries that match the filters, oldest first",
		Args:    cobra.NoArgs,
		Example: "  weir audit export > audit.jsonl\n  weir audit export --since 2026-01-01 --format csv",
	}
	addFilterFlags(cmd.Flags(), &filter)
	cmd.Flags().Var(oneOf(&format, "jsonl", "csv"), "format", "the output format; only jsonl can be verified later")
	return a.withAdmin(cmd, func(s *invocation) error {
		if format == "jsonl" {
			lines := json.NewEncoder(s.out)
			_, err := s.eachEntry(filter, func(e audit.Entry) error { return lines.Encode(e) })
			return err
		}
		w := csv.NewWriter(s.out)
		_ = w.Write(strings.Fields("seq time actor action subject node details hash")) // w.Error reports a failure.
		_, err := s.eachEntry(filter, func(e audit.Entry) error {
			return w.Write([]string{
				strconv.FormatInt(e.Seq, 10),
				e.Time.Format(time.RFC3339Nano),
				csvutil.EscapeFormula(e.Actor),
				csvutil.EscapeFormula(e.Action),
				csvutil.EscapeFormula(e.Subject),
				csvutil.EscapeFormula(e.Node),
				csvutil.EscapeFormula(string(e.Details)),
				e.Hash,
			})
		})
		w.Flush()
		return cmp.Or(err, w.Error())
	})
}

func (a *app) verifyCommand() *cobra.Command {
	var known string
	cmd := &cobra.Command{
		Use:   "verify [FILE]",
		Short: "Check that the audit log, or a full export of it, has not been altered",
		Args:  cobra.MaximumNArgs(1),
		Long: "Check the audit log's chain of hashes, in the control plane or in a full export.\n" +
			"Print the hash of the last entry, which is called the head.\n" +
			"Anyone who can write to the database could rebuild the chain.\n" +
			"To detect that, keep the head somewhere else, and pass it later as --head.",
		Example: "  weir audit verify\n  weir audit verify audit.jsonl --head 5f2c…",
	}
	cmd.Flags().StringVar(&known, "head", "", "the head's `hash` from an earlier run, which must still be in the log")
	return a.withAdmin(cmd, func(s *invocation) (err error) {
		var chain, end audit.Head
		known = strings.ToLower(strings.TrimSpace(known))
		found := known == ""
		verify := func(e audit.Entry) error {
			found = found || e.Hash == known
			return chain.Verify(e)
		}
		if len(s.args) > 0 {
			err = eachExported(s.args[0], verify)
			if errors.Is(err, audit.ErrGap) {
				err = fmt.Errorf("%w; an export that was made with filters cannot be verified", err)
			}
		} else {
			end, err = s.eachEntry(control.Filter{}, verify)
			if err == nil {
				err = chain.VerifyEnd(end)
			}
		}
		if err == nil && !found {
			err = errors.New(
				"the audit log is broken: no entry has the hash given as --head, so it was rebuilt or cut short",
			)
		}
		return s.show(map[string]any{"valid": true, "entries": chain.Seq, "head": chain.Hash}, err, func() {
			s.say("the audit log is whole: %d entries, and its head is %s", chain.Seq, chain.Hash)
		})
	})
}

// eachExported calls take for each entry in a file that `weir audit export` wrote.
func eachExported(path string, take func(audit.Entry) error) error {
	file, err := openInput(path)
	if err != nil {
		return err
	}
	defer file.Close()
	entries := json.NewDecoder(utf8text.NewReader(file))
	entries.DisallowUnknownFields()
	for n := 1; ; n++ {
		var e audit.Entry
		err := entries.Decode(&e)
		if errors.Is(err, io.EOF) && n > 1 {
			return nil
		}
		if err != nil {
			return fmt.Errorf("%s: entry %d is not one that `weir audit export` wrote as JSON Lines: %w", path, n, err)
		}
		if err := take(e); err != nil {
			return err
		}
	}
}
