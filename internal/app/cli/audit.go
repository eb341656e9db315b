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
	f.StringVar(&filter.Actor, "actor", "", "only what the token of this `name` did")
	f.StringVar(&filter.Action, "action", "", "only actions with this `text` in them, such as bypass or store")
	f.StringVar(&filter.Subject, "subject", "", "only about this `subject`, such as 'version 7'")
	f.StringVar(&filter.Node, "node", "", "only what the node of this `name` reported")
	f.Var(timeFlag{&filter.Since, -1}, "since", "from this time, or this long ago")
	f.Var(timeFlag{&filter.Until, -1}, "until", "before this time, or this long ago")
}

func (s *invocation) auditPage(f control.Filter) (control.AuditPage, error) {
	query := url.Values{
		"actor": {f.Actor}, "action": {f.Action}, "subject": {f.Subject}, "node": {f.Node},
		"after": {fmt.Sprint(f.After)}, "latest": {fmt.Sprint(f.Latest)}, "limit": {fmt.Sprint(f.Most)},
	}
	setSpan(query, f.Since, f.Until)
	return get[control.AuditPage](s, "/v1/audit?"+query.Encode())
}

func setSpan(query url.Values, since, until time.Time) {
	for name, t := range map[string]time.Time{"since": since, "until": until} {
		if !t.IsZero() {
			query.Set(name, t.Format(time.RFC3339Nano))
		}
	}
}

// eachEntry gives the head that the log had at the last page.
func (s *invocation) eachEntry(f control.Filter, take func(audit.Entry) error) (audit.Head, error) {
	f.Most = 1000
	for {
		page, err := s.auditPage(f)
		for i := 0; err == nil && i < len(page.Entries); i++ {
			f.After, err = page.Entries[i].Seq, take(page.Entries[i])
		}
		if err != nil || len(page.Entries) < f.Most {
			return page.Head, err
		}
	}
}

func (a *app) auditCommand() *cobra.Command {
	filter := control.Filter{Latest: true}
	cmd := &cobra.Command{
		Use: "audit", Short: "Show the latest of the audit log, export it, or verify it", Args: cobra.NoArgs,
		Example: "  weir audit --since 24h --action bypass\n  weir audit export > audit.jsonl\n  weir audit verify",
	}
	addFilterFlags(cmd.Flags(), &filter)
	cmd.Flags().IntVar(&filter.Most, "max", 100, "how many entries, up to 1000")
	cmd.AddCommand(a.exportCommand(), a.verifyCommand())
	return a.withAdmin(cmd, func(s *invocation) error {
		page, err := s.auditPage(filter)
		return s.show(page, err, func() {
			s.table(
				"no entries",
				"SEQ\tTIME\tBY\tACTION\tSUBJECT\tDETAILS",
				rowsOf(page.Entries, func(e audit.Entry) []any {
					if e.Node != "" {
						e.Actor += " on " + e.Node
					}
					return []any{e.Seq, e.Time, e.Actor, e.Action, cmp.Or(e.Subject, "-"), detailWords(e.Details)}
				}),
			)
		})
	})
}

// detailWords puts the reason first, and cuts long values, which --json has whole.
func detailWords(raw json.RawMessage) string {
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
		words = append(words, word)
		if key == "reason" {
			words = slices.Insert(words[:len(words)-1], 0, word)
		}
	}
	return strings.Join(words, " ")
}

func (a *app) exportCommand() *cobra.Command {
	var filter control.Filter
	format := "jsonl"
	cmd := &cobra.Command{
		Use: "export", Short: "Print every entry, or those that the filters pick, oldest first", Args: cobra.NoArgs,
		Example: "  weir audit export > audit.jsonl\n  weir audit export --since 2026-01-01 --format csv",
	}
	addFilterFlags(cmd.Flags(), &filter)
	cmd.Flags().Var(oneOf(&format, "jsonl", "csv"), "format", "only JSON Lines can be verified")
	return a.withAdmin(cmd, func(s *invocation) error {
		if format == "jsonl" {
			lines := json.NewEncoder(s.out)
			_, err := s.eachEntry(filter, func(e audit.Entry) error { return lines.Encode(e) })
			return err
		}
		w := csv.NewWriter(s.out)
		_ = w.Write(strings.Fields("seq time actor action subject node details hash")) // Error has it
		_, err := s.eachEntry(filter, func(e audit.Entry) error {
			return w.Write([]string{
				strconv.FormatInt(
					e.Seq,
					10,
				),
				e.Time.Format(time.RFC3339Nano),
				csvutil.Text(e.Actor),
				csvutil.Text(e.Action),
				csvutil.Text(e.Subject),
				csvutil.Text(e.Node),
				csvutil.Text(string(e.Details)),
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
		Short: "Check the chain of hashes, in the control plane or in a whole export",
		Args:  cobra.MaximumNArgs(1),
		Long: "Check the chain of hashes, in the control plane or in a whole export, and print its head.\n" +
			"Whoever can write to the database could rebuild the chain, so keep a head elsewhere, and pass it later as --head.",
		Example: "  weir audit verify\n  weir audit verify audit.jsonl --head 5f2c…",
	}
	cmd.Flags().StringVar(&known, "head", "", "a `hash` from an earlier run, which the chain must still have")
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
		if err := entries.Decode(&e); errors.Is(err, io.EOF) && n > 1 {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: entry %d is not one that `weir audit export` wrote as JSON Lines: %w", path, n, err)
		}
		if err := take(e); err != nil {
			return err
		}
	}
}
