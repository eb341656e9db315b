package e2e

import (
	"flag"
	"maps"
	"runtime"
	"testing"
)

var install = flag.Bool("install", false, "run TestInstall")

// buildingExamples are the first of install.md, which take minutes.
const buildingExamples = 3

// TestInstall follows the manual on a clone, and uses what it made outside of that.
func TestInstall(t *testing.T) {
	if !*install || runtime.GOOS+"/"+runtime.GOARCH != "linux/amd64" {
		t.Skip("it is long, and for linux/amd64: run make test-install")
	}
	scenes := sections(t, "shell*.txtar")
	maps.Copy(scenes, sections(t, "install.txtar"))
	runExamples(t, scenes["tools"], scenes, examplesOf(t, "../docs/start/install.md", "sh")[:buildingExamples])
}
