package config

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/base/yamlfile"
)

// List reads the file or fetches the URL, and calls add with each id. It blocks until the list has
// been read or ctx ends. It returns an error if the source cannot be read, or a line is not a
// single id.
func (ids IDs) List(ctx context.Context, add func(id string)) error {
	source, err := ids.open(ctx)
	if err != nil {
		return err
	}
	defer source.Close()
	lines := bufio.NewScanner(utf8text.NewReader(source))
	lines.Buffer(nil, 4096)
	number := 1
	for ; lines.Scan() && ctx.Err() == nil; number++ {
		// A spreadsheet may quote its one column, and pad it with empty ones.
		id := strings.TrimSpace(strings.TrimRight(strings.TrimSpace(lines.Text()), ",;\t"))
		if len(id) >= 2 && id[0] == '"' && id[len(id)-1] == '"' {
			id = strings.TrimSpace(id[1 : len(id)-1])
		}
		// If a table or a web page were mistaken for a list of ids, every real id would be refused.
		if !utf8.ValidString(id) || strings.ContainsAny(id, `,;"<[{`) || strings.ContainsFunc(id, unicode.IsControl) {
			return fmt.Errorf(
				`line %d is not one id: write one on each line, in UTF-8, with none of , ; " < [ {, a tab or a bare carriage return`,
				number,
			)
		}
		if id != "" {
			add(id)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than 4 KiB: write one id on each line", number)
	}
	return errors.Join(lines.Err(), ctx.Err())
}

func (ids IDs) open(ctx context.Context) (io.ReadCloser, error) {
	if ids.File != "" {
		return os.Open(ids.File)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, ids.URL, nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, failure.Err // the URL may hold a secret
	}
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		return nil, errors.Join(fmt.Errorf("the URL answers %d", response.StatusCode), response.Body.Close())
	}
	return response.Body, nil
}

// CheckIDs reads each route's file of ids, and returns a warning for any that is unreadable,
// malformed or empty, since its filter would then pass every id. It does not fetch lists from URLs.
func (c *Config) CheckIDs(ctx context.Context) (warnings yamlfile.Problems) {
	for _, r := range c.Routes {
		if r.Cache == nil || r.Cache.IDs == nil || r.Cache.IDs.File == "" {
			continue
		}
		ids := r.Cache.IDs
		count := 0
		err := ids.List(ctx, func(string) { count++ })
		if err == nil && count == 0 {
			err = errors.New("it lists no id")
		}
		if err != nil {
			warnings = append(warnings, yamlfile.Problem{
				Line:       ids.line,
				Column:     ids.column,
				Message:    fmt.Sprintf("%s: %v", ids.File, err),
				Suggestion: "until that is mended, every id passes",
			})
		}
	}
	return warnings
}
