package e2e

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

var newFixture = flag.String("store-fixture", "", "write what this build stores to a folder of that name in testdata/stored")

// storedAt is on the clock of every fixture that has one.
var storedAt = time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC)

// storedKind is something that users store. write leaves it in a folder, and read says what such a folder holds.
type storedKind struct {
	write func(t *testing.T, dir string)
	reads map[string]func(t *testing.T, dir string) any
}

// TestStoredDataOpens reads each release's fixtures, and must find all that the release itself found in them.
func TestStoredDataOpens(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]storedKind{"snapshot": storedSnapshot(), "redis": storedRedis(), "database": storedDatabase(), "queue": storedQueue()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if *newFixture != "" {
				writeFixture(t, filepath.Join("testdata", "stored", *newFixture, name), kind)
			}
			fixtures := must(filepath.Glob("testdata/stored/*/" + name))(t)
			testenv.Equal(t, "there is a fixture", len(fixtures) > 0, true)
			for _, fixture := range fixtures {
				for way, read := range kind.reads {
					var want, got any
					testenv.Equal(t, way, json.Unmarshal([]byte(readText(t, filepath.Join(fixture, way+".json"))), &want), nil)
					testenv.Equal(t, way, json.Unmarshal(must(json.Marshal(read(t, unpackFixture(t, fixture))))(t), &got), nil)
					wantAllOf(t, fixture+"/"+way, got, want)
				}
			}
		})
	}
}

// wantAllOf lets an object gain keys.
func wantAllOf(t *testing.T, at string, got, want any) {
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key, value := range want {
			wantAllOf(t, at+"."+key, object[key], value)
		}
	case []any:
		items, _ := got.([]any)
		testenv.Equal(t, at+"'s length", len(items), len(want))
		for i := range min(len(items), len(want)) {
			wantAllOf(t, fmt.Sprintf("%s[%d]", at, i), items[i], want[i])
		}
	default:
		testenv.Equal(t, at, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// A fixture's files are one gzipped JSON object, which keeps empty folders, and keeps tools from altering any.
const fixtureFiles = "files.json.gz"

func writeFixture(t *testing.T, fixture string, kind storedKind) {
	if _, err := os.Stat(fixture); err == nil {
		t.Fatalf("%s exists, and a fixture is never written again", fixture)
	}
	dir, files := t.TempDir(), map[string][]byte{}
	t.Run("writing", func(t *testing.T) { kind.write(t, dir) })
	testenv.Equal(t, "reading", fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			files[path+"/"] = nil
		} else if err == nil {
			files[path], err = os.ReadFile(filepath.Join(dir, path))
		}
		return err
	}), nil)
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	testenv.Equal(t, "packing", fmt.Sprint(json.NewEncoder(w).Encode(files), w.Close()), "<nil> <nil>")
	writeBytes(t, filepath.Join(fixture, fixtureFiles), packed.Bytes())
	for way, read := range kind.reads {
		writeBytes(t, filepath.Join(fixture, way+".json"), append(must(json.MarshalIndent(read(t, unpackFixture(t, fixture)), "", " "))(t), '\n'))
	}
}

func unpackFixture(t *testing.T, fixture string) string {
	dir, files := t.TempDir(), map[string][]byte{}
	unpacked := must(gzip.NewReader(strings.NewReader(readText(t, filepath.Join(fixture, fixtureFiles)))))(t)
	testenv.Equal(t, fixture, json.Unmarshal(must(io.ReadAll(unpacked))(t), &files), nil)
	for path, content := range files {
		if strings.HasSuffix(path, "/") {
			testenv.Equal(t, path, os.MkdirAll(filepath.Join(dir, path), 0o700), nil)
		} else {
			writeBytes(t, filepath.Join(dir, path), content)
		}
	}
	return dir
}

func writeBytes(t *testing.T, path string, content []byte) {
	t.Helper()
	testenv.Equal(t, path, fmt.Sprint(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644)), "<nil> <nil>")
}
