package logfile

import (
	"errors"
	"strconv"
	"strings"
)

// These are the fields of an access log, in the order of accessNames.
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
	// sources maps each wanted field to one of the field constants, or to -1 if access logs lack
	// it.
	sources []int
	// last is the highest value in sources. It lets parse skip the end of a line that is not
	// needed.
	last  int
	times timeParser
}

func newAccessParser(options Options) *accessParser {
	p := &accessParser{times: timeParser{order: options.DateOrder}}
	for _, name := range options.Fields {
		source := indexOfName(strings.Fields(accessNames), name)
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
	// If the second field looks like an address, then the first is Apache's virtual host.
	second, after, _ := strings.Cut(before, " ")
	if second != "-" && strings.Contains(after, " ") && strings.ContainsAny(second, ".:") {
		fields[fieldHost], _, _ = strings.Cut(fields[fieldIP], ":")
		fields[fieldIP] = second
		before = after
	}
	_, user, _ := strings.Cut(before, " ")
	if user != `""` {
		fields[fieldUser] = unescape(user)
	}

	request, rest, whole := cutQuoted(rest)
	if !whole {
		return errNoRequest
	}
	// A request line that is not HTTP has no method or path, but still counts for its address.
	if method, target, ok := strings.Cut(request, " "); ok {
		if end := strings.LastIndex(target, " HTTP/"); end >= 0 {
			target = target[:end]
		}
		target, _, _ = strings.Cut(target, "?")
		fields[fieldMethod] = method
		fields[fieldPath] = target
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

// cutQuoted returns the unescaped quoted field at the start of text, and the text after it. If the
// closing quote is missing, it returns the partial field, and whole is false.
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
		backslashes := end - len(strings.TrimRight(text[:end], `\`))
		if backslashes%2 == 0 {
			return unescape(text[:end]), strings.TrimPrefix(text[end+1:], " "), true
		}
	}
}

// unescape decodes the C-style escapes that nginx and Apache write.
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
