package testenv

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"
)

// Data finds real input that may not be passed on, or skips the test.
func Data(tb testing.TB, path ...string) string {
	tb.Helper()
	dir := os.Getenv("WEIR_TEST_DATA")
	if _, here, _, _ := runtime.Caller(0); dir == "" {
		dir = filepath.Join(filepath.Dir(here), "..", "..", "..", "shared", "data")
	}
	found, err := filepath.Abs(filepath.Join(dir, filepath.Join(path...)))
	if _, missing := os.Stat(found); err != nil || missing != nil {
		Skip(tb, filepath.Join(path...)+" is not there; set WEIR_TEST_DATA")
	}
	return found
}

// AvoidMidnight keeps windows of a day or more from ending within the next minute.
func AvoidMidnight() {
	if left := time.Until(time.Now().Truncate(24 * time.Hour).Add(24 * time.Hour)); left < time.Minute {
		time.Sleep(left)
	}
}
