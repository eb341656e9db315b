package testenv

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"
)

// Data returns the absolute path of a file of real-world input, which may not be redistributed and
// so is not in the repository. It looks in the folder that WEIR_TEST_DATA names, or else in
// shared/data beside the repository, and skips the test if the file is missing.
func Data(tb testing.TB, path ...string) string {
	tb.Helper()
	dir := os.Getenv("WEIR_TEST_DATA")
	if dir == "" {
		_, here, _, _ := runtime.Caller(0)
		dir = filepath.Join(filepath.Dir(here), "..", "..", "..", "shared", "data")
	}
	found, err := filepath.Abs(filepath.Join(dir, filepath.Join(path...)))
	if err == nil {
		_, err = os.Stat(found)
	}
	if err != nil {
		Skip(tb, filepath.Join(path...)+" is not there; set WEIR_TEST_DATA")
	}
	return found
}

// AvoidMidnight sleeps until midnight UTC if that is less than a minute away, so that no window of
// a day or more ends during a short test.
func AvoidMidnight() {
	if left := time.Until(time.Now().Truncate(24 * time.Hour).Add(24 * time.Hour)); left < time.Minute {
		time.Sleep(left)
	}
}
