package embeddedbroker

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// This file syncs JetStream's files from outside, since JetStream itself syncs either on a timer or
// once for each write, which is too slow. It relies on three facts, which the tests check:
//
//   - A stream's messages are in numbered block files, and are appended to the highest.
//   - A message has been written to its file before it is acknowledged or can be read.
//   - To compact a block, JetStream renames a new file over it, and syncs that only later.
//
// A power cut just after such a rename could leave a block empty. So each block that has been
// synced also has a hard link in linksDir, which keeps the old file until the new one is synced.

// These name the files and folders inside the broker's folder.
const (
	streamsDir  = "jetstream/$G/streams"
	linksDir    = "synced"
	blocksDir   = "msgs"
	blockSuffix = ".blk"
	// pendingLink is the name of a block's hard link while the block's first sync is running.
	pendingLink = "pending"
)

// scope says how much of a stream a sync covers. Each includes the ones before it.
type scope int

const (
	// newBlocks covers the blocks that may have been appended to since the last sync.
	newBlocks scope = iota
	// allBlocks also covers the blocks that have been compacted or deleted.
	allBlocks
	// allFiles also covers the settings of the stream and of its consumer.
	allFiles
)

// syncFunc syncs a file or a folder. Tests replace it to see what a power cut would leave.
type syncFunc func(path string, isFolder bool) error

func syncToDisk(path string, isFolder bool) error {
	if isFolder {
		return atomicfile.SyncFolder(path)
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// streamFiles tracks which of one stream's files have been synced to disk. It is not safe for
// concurrent use.
type streamFiles struct {
	root, name string
	syncPath   syncFunc
	// synced maps each block's number to the file's state when its last sync began.
	synced map[int]fs.FileInfo
	// last is the highest block number at the last sync.
	last int
}

func (s *streamFiles) folder() string { return filepath.Join(s.root, streamsDir, s.name) }

func (s *streamFiles) blocks() string { return filepath.Join(s.folder(), blocksDir) }

func (s *streamFiles) links() string { return filepath.Join(s.root, linksDir, s.name) }

func blockName(number int) string { return strconv.Itoa(number) + blockSuffix }

// sync blocks until everything that was written to the stream before the call is on disk.
func (s *streamFiles) sync(wanted scope) error {
	if wanted == allFiles {
		if err := s.syncSettings(); err != nil {
			return err
		}
	}
	numbers, err := listBlocks(s.blocks())
	if err != nil {
		return err
	}
	highest := 0
	if len(numbers) > 0 {
		highest = numbers[len(numbers)-1]
	}
	if highest < s.last {
		s.last = 0 // JetStream has restarted its block numbers
	}
	for _, number := range numbers {
		if wanted == newBlocks && number < s.last {
			continue
		}
		// A block that has just been deleted has nothing left to keep.
		if err := s.syncBlock(number); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	s.last = highest
	if wanted == newBlocks {
		return nil
	}
	return s.forgetDeleted(numbers)
}

// listBlocks returns the numbers of the blocks in a folder, in order.
func listBlocks(folder string) ([]int, error) {
	entries, err := os.ReadDir(folder)
	var numbers []int
	for _, entry := range entries {
		text, isBlock := strings.CutSuffix(entry.Name(), blockSuffix)
		number, err := strconv.Atoi(text)
		if isBlock && err == nil {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers, err
}

// syncBlock syncs a block if it is new, has been replaced or has changed in size since its last
// sync.
func (s *streamFiles) syncBlock(number int) error {
	path := filepath.Join(s.blocks(), blockName(number))
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	before := s.synced[number]
	switch {
	case before == nil || !os.SameFile(before, info):
		err = s.syncNewFile(number)
	case before.Size() != info.Size():
		err = s.syncPath(path, false)
	}
	if err == nil {
		s.synced[number] = info
	}
	return err
}

// syncNewFile syncs a block that has been created or compacted, together with its folder, and then
// points the block's hard link at it.
func (s *streamFiles) syncNewFile(number int) error {
	path := filepath.Join(s.blocks(), blockName(number))
	// The hard link is made first, and the file is synced through the link, since a compaction may
	// replace the block meanwhile.
	pending := filepath.Join(s.links(), pendingLink)
	if err := os.RemoveAll(pending); err != nil {
		return err
	}
	isLinked := os.Link(path, pending) == nil // some file systems have no hard links
	if isLinked {
		path = pending
	}
	if err := s.syncPath(path, false); err != nil {
		return err
	}
	if err := s.syncPath(s.blocks(), true); err != nil {
		return err
	}
	link := filepath.Join(s.links(), blockName(number))
	var err error
	if isLinked {
		err = os.Rename(pending, link)
	} else {
		err = os.RemoveAll(link)
	}
	if err != nil {
		return err
	}
	return s.syncPath(s.links(), true)
}

// forgetDeleted removes the hard links of the blocks that are not in numbers, which frees their
// disk space.
func (s *streamFiles) forgetDeleted(numbers []int) error {
	for number := range s.synced {
		if _, exists := slices.BinarySearch(numbers, number); exists {
			continue
		}
		if err := os.RemoveAll(filepath.Join(s.links(), blockName(number))); err != nil {
			return err
		}
		delete(s.synced, number)
	}
	return nil
}

// syncSettings syncs all of the stream's files other than its blocks, and the folders that lead to
// them.
func (s *streamFiles) syncSettings() error {
	if err := os.MkdirAll(s.links(), 0o700); err != nil {
		return err
	}
	err := filepath.WalkDir(s.folder(), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && path == s.blocks() {
			return fs.SkipDir
		}
		if err == nil {
			err = s.syncPath(path, entry.IsDir())
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // a temporary file has disappeared during the walk
		}
		return err
	})
	for _, folder := range []string{streamsDir, "jetstream/$G", "jetstream", linksDir, "."} {
		err = errors.Join(err, s.syncPath(filepath.Join(s.root, folder), true))
	}
	return err
}
