package envoyconfig

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/filewatch"
	"github.com/weirhq/weir/internal/base/yamlfile"
)

// maxFiles also ends a loop of symlinks.
const maxFiles = 10_000

// List gives a file itself, or a folder's files at any depth. It leaves out hidden
// ones, among which a Kubernetes mount keeps second copies, and editors' backups.
func List(path string) (files []string, err error) {
	for paths, seen := []string{path}, 0; len(paths) > 0; paths = paths[1:] {
		info, err := os.Stat(paths[0])
		if err != nil {
			return nil, err
		}
		seen++
		if seen > maxFiles {
			return nil, fmt.Errorf("%s has more than %d files", path, maxFiles)
		}
		if !info.IsDir() {
			files = append(files, paths[0])
			continue
		}
		entries, err := os.ReadDir(paths[0])
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if name := entry.Name(); !strings.HasPrefix(name, ".") && !strings.HasSuffix(name, "~") {
				paths = append(paths, filepath.Join(paths[0], name))
			}
		}
	}
	return files, nil
}

// Source is the files at a path.
func Source(path string) filewatch.Source {
	return filewatch.Source{List: func() ([]string, error) { return List(path) }, Read: yamlfile.ReadFile}
}

// Parse reads files. With merge, several may have one domain.
func Parse(files []filewatch.File, merge bool) (*Config, error) {
	config := &Config{Domains: map[string]*Domain{}}
	var faults []error
	for _, file := range files {
		warnings, err := config.Add(file.Content, merge)
		if err != nil {
			faults = append(faults, fmt.Errorf("%s is not a valid Envoy rate limit file:\n%w", file.Path, err))
		}
		for _, warning := range warnings {
			config.Warnings = append(config.Warnings, file.Path+": "+warning.String())
		}
	}
	return config, errors.Join(faults...)
}

// Add reads one more file. Its error is a yamlfile.Problems, after which the
// config is good only for finding more.
func (c *Config) Add(source []byte, merge bool) (warnings yamlfile.Problems, err error) {
	root, err := yamlfile.Load(source)
	if err != nil {
		return nil, err
	}
	var p parser
	p.parseFile(root, c, merge)
	return p.Warnings(), p.Err()
}

// Recognise tells a file in this format from a Weir policy.
func Recognise(source []byte) bool {
	root, err := yamlfile.Load(source)
	if err != nil {
		return false
	}
	return slices.ContainsFunc(new(yamlfile.Reader).Pairs(root, ""), func(pair yamlfile.Pair) bool {
		return pair.Key.Value == "domain" || pair.Key.Value == "descriptors"
	})
}
