package filewatch

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFileIsNotLoadedWhileItsWriterHasItOpen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	synctest.Test(t, func(t *testing.T) {
		check := func(_ any, err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		check(nil, os.WriteFile(path, []byte("old"), 0o600))
		loaded := make(chan string, 10)
		go SingleFile(path, os.ReadFile).Follow(t.Context(), []File{{path, []byte("old")}}, func(files []File, _ error) {
			loaded <- string(files[0].Content)
		})
		synctest.Wait()

		file, err := os.Create(path)
		check(nil, err)
		check(file.WriteString("half"))
		time.Sleep(30 * time.Second)
		check(file.WriteString(" and half"))
		check(nil, file.Close())
		closed := time.Now()
		if got := <-loaded; got != "half and half" || time.Since(closed) > time.Second {
			t.Errorf("loaded %q after %v", got, time.Since(closed))
		}

		file, err = os.Create(path)
		check(nil, err)
		defer file.Close()
		check(file.WriteString("never closed"))
		written := time.Now()
		if got := <-loaded; got != "never closed" || time.Since(written) > time.Minute+time.Second {
			t.Errorf("loaded %q after %v", got, time.Since(written))
		}
	})
}
