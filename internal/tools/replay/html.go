package replay

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/weirhq/weir/internal/limit/policy"
)

//go:embed report.html
var pageTemplate string

// Names holds the paths of the files that a replay read, for the heading of the HTML report.
type Names struct {
	Policy, Against string
	Logs            []string
}

// plotWidth and plotHeight are the size of a chart without its margins.
const plotWidth, plotHeight = 880.0, 180.0

// chart holds what the HTML template needs to draw one chart.
type chart struct {
	Title  string
	Series []series
	// Columns has one area for each bucket, whose tooltip gives the bucket's figures.
	Columns []column
	// Levels labels the vertical axis, and Times the horizontal axis.
	Levels, Times []tick
}

type series struct{ Name, Class, Path string }

type column struct {
	X, Width float64
	Text     string
}

type tick struct {
	At   float64
	Text string
}

// plot describes one series to draw: its label, its CSS class, and its value in a bucket.
type plot struct {
	name, class string
	value       func(bucket) int64
}

// axisTop returns a round, even number of at least n, so that an axis's midpoint is whole too.
func axisTop(n int64) int64 {
	for scale := int64(1); ; scale *= 10 {
		for _, top := range []int64{2, 4, 6, 8, 10} {
			if top*scale >= n {
				return top * scale
			}
		}
	}
}

func (t *timeline) chart(title string, numbers *message.Printer, plots ...plot) chart {
	width := time.Duration(t.width) * time.Second
	c := chart{Title: title + " in each " + strings.TrimPrefix(policy.SpanWords(width), "1 ")}
	highest := int64(0)
	step := plotWidth / float64(len(t.buckets))
	labelEvery := (len(t.buckets) + 5) / 6 // at most six labels on the time axis
	layout := "Jan 2 15:04"
	if width < time.Minute {
		layout = time.TimeOnly
	}
	for i, b := range t.buckets {
		at := time.Unix(t.start+int64(i)*t.width, 0).UTC()
		text := at.Format(time.DateTime)
		for _, p := range plots {
			highest = max(highest, p.value(b))
			text += numbers.Sprintf("\n%s: %d", p.name, p.value(b))
		}
		c.Columns = append(c.Columns, column{float64(i) * step, step, text})
		if i%labelEvery == 0 {
			c.Times = append(c.Times, tick{float64(i) * step, at.Format(layout)})
		}
	}
	top := axisTop(highest)
	height := func(n int64) float64 { return plotHeight * (1 - float64(n)/float64(top)) }
	for _, level := range []int64{0, top / 2, top} {
		c.Levels = append(c.Levels, tick{height(level), numbers.Sprint(level)})
	}
	for _, p := range plots {
		path := fmt.Appendf(nil, "M0 %g", plotHeight)
		for i, b := range t.buckets {
			path = fmt.Appendf(path, "V%.1fH%.1f", height(p.value(b)), float64(i+1)*step)
		}
		c.Series = append(c.Series, series{p.name, p.class, fmt.Sprintf("%sV%g", path, plotHeight)})
	}
	return c
}

// WriteHTML writes the report as one self-contained HTML page, with no scripts or external files.
func (r *Report) WriteHTML(w io.Writer, names Names) error {
	numbers := message.NewPrinter(language.English)
	requests := plot{"Requests", "requests", func(b bucket) int64 { return b.requests }}
	denied := plot{"Denied", "denied", func(b bucket) int64 { return b.denied }}
	charts := []chart{r.timeline.chart("Requests", numbers, requests, denied)}
	if r.Against != nil {
		denied.name = "New policy"
		oldDenied := plot{"Old policy", "old", func(b bucket) int64 { return b.oldDenied }}
		charts = append(charts, r.timeline.chart("Denials", numbers, denied, oldDenied))
	}
	page, err := template.New("").Funcs(template.FuncMap{
		"number":  func(n int64) string { return numbers.Sprint(n) },
		"share":   formatShare,
		"file":    filepath.Base,
		"clip":    func(text string) string { return fmt.Sprintf("%.200s", text) },
		"instant": func(t time.Time) string { return t.Format(time.DateTime) },
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	return page.Execute(w, struct {
		*Report
		Names  Names
		Charts []chart
	}{r, names, charts})
}
