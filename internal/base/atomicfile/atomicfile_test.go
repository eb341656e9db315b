//go:build unix

package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func replaceSync(t *testing.T, sync func(*os.File) error) {
	original := syncFile
	syncFile = sync
	t.Cleanup(func() { syncFile = original })
}

func TestWriteSyncsEachFolderThatGainedAName(t *testing.T) {
	root := t.TempDir()
	path := filepath.Join(root, "a", "b", "file")
	var synced []string
	var wasInPlace bool
	replaceSync(t, func(folder *os.File) error {
		synced = append(synced, folder.Name())
		_, err := os.Stat(path)
		wasInPlace = err == nil
		return folder.Sync()
	})
	if err := Write(path, []byte("text")); err != nil {
		t.Fatal(err)
	}
	if want := []string{root, filepath.Join(root, "a"), filepath.Dir(path)}; !slices.Equal(synced, want) {
		t.Errorf("synced %v, want %v", synced, want)
	}
	if !wasInPlace {
		t.Error("the last sync came before the rename")
	}
}

func TestWriteFailsWithItsFolderUnlessThatCannotBeSynced(t *testing.T) {
	for failure, want := range map[error]error{syscall.EIO: syscall.EIO, syscall.EINVAL: nil, syscall.ENOTSUP: nil} {
		replaceSync(t, func(*os.File) error { return failure })
		if err := Write(filepath.Join(t.TempDir(), "file"), nil); !errors.Is(err, want) {
			t.Errorf("after %v: got %v, want %v", failure, err, want)
		}
	}
}
