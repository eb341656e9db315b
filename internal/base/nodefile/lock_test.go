package nodefile

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestADataDirHasOneOwnerAtATime(t *testing.T) {
	dir := Dir(filepath.Join(t.TempDir(), "new"))
	for range 2 {
		unlock, err := dir.Lock()
		if err != nil {
			t.Fatal(err)
		}
		if _, err := (dir + "/.").Lock(); err == nil || !strings.Contains(err.Error(), "another process is using") {
			t.Errorf("a second owner got %v", err)
		}
		if err := unlock(); err != nil {
			t.Fatal(err)
		}
	}
}
