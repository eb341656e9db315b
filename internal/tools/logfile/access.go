package logfile

import (
	"errors"
	"strconv"
	"strings"
)

// The fields of an access log, in the order of accessNames.
const (
	fieldHost = iota
	fieldIP
	fieldUser
	fieldMethod
	fieldPath
	fieldStatus
	fieldBytes
	fieldReferer
	fieldUserAgent
	fieldCount
)

const accessNames = "host ip user method path status bytes referer user_agent"

var (
	errNotAccess = errors.New("it is not in the common or combined format: no address and [time]")
	errNoRequest = errors.New("it has no whole quoted request after its time")
)

// accessParser reads nginx's and Apache's common and combined formats, with or
// without Apache's leading virtual host.
type accessParser struct {
	// sources gives each wanted field's place among the log's, or -1.
	sources []int
	// last is the furthest field that is wanted.
	last  int
	times timeParser
}

func newAccessParser(options Options) *accessParser {
	p := &accessParser{times: timeParser{order: options.DateOrder}}
	for _, name := range options.Fields {
		source := position(strings.Fields(accessNames), name)
		p.sources = append(p.sources, source)
		p.last = max(p.last, source)
	}
	return p
}

// cutAccessTime splits a line around its bracketed time.
func cutAccessTime(line string) (before, stamp, after string, ok bool) {
	end := strings.Index(line, `] "`)
	start := strings.LastIndex(line[:max(end, 0)], " [")
	if start < 0 || strings.Count(line[:start], " ") < 2 ||
		strings.Contains(line[:start], `"`) && !strings.HasSuffix(line[:start], ` ""`) {
		return "", "", "", false
	}
	return line[:start], line[start+2 : end], line[end+2:], true
}

func (p *accessParser) parse(line []byte, e *Entry) (err error) {
	before, stamp, rest, ok := cutAccessTime(string(line))
	if !ok {
		return errNotAccess
	}
	e.Time, err = p.times.parse(stamp)
	if err != nil {
		return err
	}
	var fields [fieldCount]string
	fields[fieldIP], before, _ = strings.Cut(before, " ")
	if second, after, _ := strings.Cut(
		before,
		" ",
	); second != "-" && strings.Contains(after, " ") &&
		strings.ContainsAny(second, ".:") {
		fields[fieldHost], _, _ = strings.Cut(fields[fieldIP], ":")
		fields[fieldIP] = second
		before = after
	}
	if _, user, _ := strings.Cut(before, " "); user != `""` {
		fields[fieldUser] = unescape(user)
	}

	request, rest, whole := cutQuoted(rest)
	if !whole {
		return errNoRequest
	}
	// A request that is not HTTP still came from its address.
	if method, target, ok := strings.Cut(request, " "); ok {
		if end := strings.LastIndex(target, " HTTP/"); end >= 0 {
			target = target[:end]
		}
		target, _, _ = strings.Cut(target, "?")
		fields[fieldMethod], fields[fieldPath] = method, target
	}
	fields[fieldStatus], rest, _ = strings.Cut(rest, " ")
	fields[fieldBytes], rest, _ = strings.Cut(rest, " ")
	if p.last >= fieldReferer {
		fields[fieldReferer], rest, _ = cutQuoted(rest)
		fields[fieldUserAgent], _, _ = cutQuoted(rest)
	}
	for i, source := range p.sources {
		if source >= 0 && fields[source] != "" && fields[source] != "-" {
			e.Values[i] = Value{fields[source], true}
		}
	}
	return nil
}

// cutQuoted gives what there is of a field that is cut short.
func cutQuoted(text string) (field, rest string, whole bool) {
	text, ok := strings.CutPrefix(text, `"`)
	if !ok {
		return "", "", false
	}
	for end := 0; ; end++ {
		next := strings.IndexByte(text[end:], '"')
		if next < 0 {
			return unescape(text), "", false
		}
		end += next
		if backslashes := end - len(strings.TrimRight(text[:end], `\`)); backslashes%2 == 0 {
			return unescape(text[:end]), strings.TrimPrefix(text[end+1:], " "), true
		}
	}
}

// unescape undoes the C-style escapes that both servers write.
func unescape(text string) string {
	if !strings.Contains(text, `\`) {
		return text
	}
	var plain []byte
	for text != "" {
		if text[0] == '\\' {
			if c, isRune, rest, err := strconv.UnquoteChar(text, '"'); err == nil && !isRune {
				plain = append(plain, byte(c))
				text = rest
				continue
			}
		}
		plain = append(plain, text[0])
		text = text[1:]
	}
	return string(plain)
}
