package embeddedbroker

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// repair undoes what a power cut may have left half written. It runs before the server starts.
func repair(root string) error {
	streams, err := os.ReadDir(filepath.Join(root, streamsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, stream := range streams {
		if !stream.IsDir() {
			continue
		}
		files := &streamFiles{root: root, name: stream.Name()}
		if err := errors.Join(files.restoreBlocks(), files.dropDamagedProgress()); err != nil {
			return err
		}
	}
	return os.RemoveAll(filepath.Join(root, linksDir))
}

// restoreBlocks undoes each compaction that is not known to have been synced. That loses nothing,
// since the file from before a compaction has every message that the new file has.
func (s *streamFiles) restoreBlocks() error {
	numbers, err := listBlocks(s.links())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, number := range numbers {
		if err := s.restoreBlock(number); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// restoreBlock puts a block's hard link back in the block's place, if they are different files.
func (s *streamFiles) restoreBlock(number int) error {
	path := filepath.Join(s.blocks(), blockName(number))
	link := filepath.Join(s.links(), blockName(number))
	current, err := os.Stat(path)
	if err != nil {
		return err
	}
	synced, err := os.Stat(link)
	if err != nil || os.SameFile(current, synced) {
		return err
	}
	// The index may describe the newer file. Without one, JetStream reads the blocks.
	if err := os.RemoveAll(filepath.Join(s.blocks(), "index.db")); err != nil {
		return err
	}
	if err := os.Rename(link, path); err != nil {
		return err
	}
	return atomicfile.SyncFolder(s.blocks())
}

// dropDamagedProgress deletes the consumer's record of what it has delivered, if that file is
// blank, as it can be because JetStream never syncs it. Every job in the stream is then delivered
// again.
func (s *streamFiles) dropDamagedProgress() error {
	path := filepath.Join(s.folder(), "obs", "workers", "o.dat")
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	// A file whose content never reached the disk is empty, or all zeros.
	if !slices.ContainsFunc(content, func(b byte) bool { return b != 0 }) {
		return os.Remove(path)
	}
	return nil
}
