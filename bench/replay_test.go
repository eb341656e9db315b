package bench

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/tools/replay"
)

const replayPolicy = `limits:
  - {name: site, rate: 600/s}
  - {name: client, per: ip, rate: 20/min}
  - {name: search, match: {path: /search/*}, per: ip, rate: 5/min, algorithm: sliding_log}`

type logFormat struct{ name, header, line, time string }

// writeLog makes 500 requests a second, up to 59 s out of order. Half come from
// 100 busy clients, and half from addresses that are hardly ever seen again.
func writeLog(b *testing.B, format logFormat, lines int) string {
	path := filepath.Join(b.TempDir(), "log")
	file, err := os.Create(path)
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	w, random, start := bufio.NewWriter(file), rand.New(rand.NewPCG(1, 2)), time.Date(2026, 1, 15, 0, 0, 0, 0, time.UTC)
	fmt.Fprint(w, format.header)
	for n := range lines {
		client := random.IntN([]int{100, 1 << 24}[n%2])
		at := start.Add(time.Duration(n)*2*time.Millisecond - time.Duration(random.IntN(59))*time.Second)
		fmt.Fprintf(w, format.line, fmt.Sprintf("10.%d.%d.%d", client>>16, client>>8&255, client&255), at.Format(format.time),
			fmt.Sprintf("/%s/%d", []string{"search", "items", "static/images"}[n%3], random.IntN(10_000)),
			"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36")
	}
	if err := w.Flush(); err != nil {
		b.Fatal(err)
	}
	return path
}

// BenchmarkReplay runs the built command, to see the whole process's memory.
func BenchmarkReplay(b *testing.B) {
	binary, policy := buildWeir(b), testenv.File(b, "policy.yaml", replayPolicy)
	for _, format := range []logFormat{
		{"combined", "", `%s - - [%s] "GET %s HTTP/1.1" 200 5120 "https://example.com/catalogue" "%s"` + "\n", "02/Jan/2006:15:04:05 -0700"},
		{"jsonl", "", `{"ip":"%s","time":"%s","method":"GET","path":"%s","status":200,"agent":"%s"}` + "\n", time.RFC3339Nano},
		{"csv", "ip,time,path,agent\n", "%s,%s,%s,%q\n", time.RFC3339Nano},
	} {
		for _, lines := range []int{1_000_000, 5_000_000} {
			b.Run(fmt.Sprintf("format=%s/lines=%d", format.name, lines), func(b *testing.B) {
				cmd := exec.CommandContext(b.Context(), binary, "replay", "--json", "--policy", policy, writeLog(b, format, lines))
				var output bytes.Buffer
				cmd.Stdout = &output
				start := time.Now()
				peak, err := runForPeak(cmd)
				took := time.Since(start)
				var report replay.Report
				if err != nil || json.Unmarshal(output.Bytes(), &report) != nil || report.Requests != int64(lines) || report.Denied == 0 {
					b.Fatalf("%v: %.500s", err, &output)
				}
				b.ReportMetric(float64(lines)/took.Seconds(), "lines/s")
				b.ReportMetric(peak, "peak-MiB")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}

// runForPeak gives the most resident memory, in MiB. It reads /proc, since the
// figure of getrusage starts from that of the parent.
func runForPeak(cmd *exec.Cmd) (peak float64, err error) {
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	for {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
		_, figure, _ := strings.Cut(string(status), "VmHWM:")
		if _, err := fmt.Sscan(figure, &peak); err != nil {
			return peak / 1024, cmd.Wait()
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func buildWeir(b *testing.B, tags ...string) string {
	binary := filepath.Join(b.TempDir(), "weir")
	if output, err := exec.CommandContext(b.Context(), "go", "build", "-C", "..", "-tags", strings.Join(tags, ","), "-o", binary, "./cmd/weir").CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, output)
	}
	return binary
}
