package backup

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
)

func FuzzBackup(f *testing.F) {
	const lines = `{"weir_backup":1,"schema":4}` + "\n" + `{"table":"plane","row":{"head":"{}"}}` + "\n"
	f.Add(fmt.Sprintf(`%s{"sha256":"%x"}`, lines, sha256.Sum256([]byte(lines))))
	f.Fuzz(func(t *testing.T, text string) {
		var rows []string
		err := read(strings.NewReader(text), func(line record) error {
			rows = append(rows, fmt.Sprint(line))
			return nil
		})
		if want := "[{1 4  map[] } {0 0 plane map[head:{}] }]"; err == nil && fmt.Sprint(rows) != want {
			t.Fatalf("an altered backup was taken as %s", rows)
		}
	})
}
