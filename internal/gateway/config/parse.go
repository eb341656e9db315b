package config

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/policy"
)

const maxRoutes = 1000

type node = yamlfile.Node

// parser builds a Config, and collects every problem that it finds on the way.
type parser struct {
	yamlfile.Reader
	Config
	dir string
	// expanded is the set of nodes whose values came from environment variables, wholly or in part.
	expanded       map[*node]bool
	modelUpstreams []string
}

// Recognise reports whether source looks like a gateway's configuration rather than a policy,
// judging by its top-level keys.
func Recognise(source []byte) bool {
	root, err := yamlfile.Load(source)
	return err == nil && slices.ContainsFunc(new(yamlfile.Reader).Pairs(root, ""), func(pair yamlfile.Pair) bool {
		return strings.HasPrefix(pair.Key.Value, "upstream") || strings.HasPrefix(pair.Key.Value, "route")
	})
}

// Parse parses and validates a gateway's configuration. It expands environment variables and reads
// TLS files, with relative paths resolved against dir. Its error is a yamlfile.Problems that lists
// every problem found.
func Parse(dir string, source []byte) (*Config, error) {
	root, err := yamlfile.Load(source)
	if err != nil {
		return nil, err
	}
	p := &parser{dir: dir, expanded: map[*node]bool{}}
	p.expand(root)
	if p.Err() != nil {
		return nil, p.Err()
	}
	fields := p.Fields(root, "the gateway's file", "version", "upstreams", "routes")
	p.Int(fields["version"], "version", 1, 1, 1)
	p.modelUpstreams = modelUpstreams(fields["routes"])
	for _, pair := range p.Pairs(fields["upstreams"], "upstreams") {
		p.checkName(pair.Key, "an upstream")
		p.Upstreams = append(p.Upstreams, p.parseUpstream(pair.Key, pair.Value))
	}
	routes := p.Items(fields["routes"])
	if len(routes) == 0 || len(routes) > maxRoutes {
		p.Fail(
			root,
			"write routes like [{name: all, upstream: shop}]",
			"the gateway needs from 1 to %d routes",
			maxRoutes,
		)
	} else {
		p.routesAt = fields["routes"]
		p.parseRoutes(routes)
	}
	if err := p.Err(); err != nil {
		return nil, err
	}
	p.Config.Warnings = p.Reader.Warnings()
	return &p.Config, nil
}

var variablePattern = regexp.MustCompile(`\$?\$\{[^}]*\}?`)

// expand replaces ${NAME} by that environment variable in n and all nodes below it. It works on
// parsed values and not on the file's text, so that no variable can change the file's structure.
func (p *parser) expand(n *node) {
	for _, child := range n.Content {
		p.expand(child)
	}
	if n.Alias != nil || !strings.Contains(n.Value, "${") {
		return
	}
	n.Value = variablePattern.ReplaceAllStringFunc(n.Value, func(written string) string {
		if strings.HasPrefix(written, "$$") {
			return written[1:]
		}
		name, closed := strings.CutSuffix(written[2:], "}")
		value, isSet := os.LookupEnv(name)
		p.expanded[n] = true
		if !closed || !variableName.MatchString(name) {
			p.Fail(n, "write it like ${MODEL_KEY}, or $${ for those two characters", "%.64q is not a variable", written)
		} else if !isSet || value == "" {
			p.Fail(
				n,
				"set it for the node, or write $${ for those two characters",
				"the environment variable %s is not set, or is empty",
				name,
			)
		}
		return value
	})
}

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

func (p *parser) checkName(n *node, what string) {
	if !policy.IsRegion(n.Value) {
		p.Fail(n, "use 1 to 63 letters, digits or any of . _ -", "%.64q cannot be the name of %s", n.Value, what)
	}
}

// section reads a map that may also be written as true, for its defaults, or as false. It returns
// nil if the section is absent or false.
func (p *parser) section(n *node, what string, keys ...string) yamlfile.Fields {
	switch {
	case n == nil:
		return nil
	case yamlfile.IsMap(n) || yamlfile.IsList(n):
		return p.Fields(n, what, keys...)
	case p.Bool(n, what):
		return yamlfile.Fields{}
	}
	return nil
}

// timeout reads a duration of at least a millisecond, and returns fallback if n is absent. Zero is
// accepted only if fallback is zero.
func (p *parser) timeout(n *node, what string, fallback time.Duration) time.Duration {
	d := policy.ReadSpan(&p.Reader, n, what, fallback)
	if n != nil && d == 0 && fallback != 0 || n != nil && d > 0 && d < time.Millisecond {
		p.Fail(n, "write at least 1ms", "%s is too short", what)
		return fallback
	}
	return d
}

var sizePattern = regexp.MustCompile(`^(?i)([0-9]+(?:\.[0-9]+)?)\s*(?:([kmg])i?)?b?$`)

// sizeUnits maps the lower-case prefix of a size's unit to its number of bytes.
var sizeUnits = map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

// size reads a number of bytes from 1 to most, such as 512KiB, and returns fallback if n is absent.
func (p *parser) size(n *node, what string, most, fallback int64) int64 {
	text, ok := p.Text(n, what)
	if !ok {
		return fallback
	}
	if parts := sizePattern.FindStringSubmatch(strings.TrimSpace(text)); parts != nil {
		count, _ := strconv.ParseFloat(parts[1], 64) // a number out of range parses as infinite
		bytes := count * sizeUnits[strings.ToLower(parts[2])]
		if bytes >= 1 && bytes <= float64(most) {
			return int64(bytes)
		}
	}
	largest := fmt.Sprint(most>>20, "MiB")
	if most < 1<<20 {
		largest = fmt.Sprint(most>>10, "KiB")
	}
	p.Fail(n, "write it like 512KiB, up to "+largest, "%s cannot be %.64q", what, text)
	return fallback
}

// percent reads a percentage as a fraction, and returns fallback if n is absent.
func (p *parser) percent(n *node, what string, fallback float64) float64 {
	return policy.ReadPercent(&p.Reader, n, what, fallback)
}

// path reads a file's path, and resolves it against the configuration's folder.
func (p *parser) path(n *node, what string) string {
	path, _ := p.Text(n, what)
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(p.dir, path)
}
