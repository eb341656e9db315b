package e2e

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// withChecks adds check(err) after each statement of an example that assigns err, since the manual
// omits error handling.
func withChecks(t *testing.T, e example) string {
	const head = "package p; func _() {"
	source := head + e.text + "}"
	file := must(parser.ParseFile(token.NewFileSet(), e.name, source, 0))(t)
	for _, statement := range slices.Backward(file.Decls[0].(*ast.FuncDecl).Body.List) {
		if set, ok := statement.(*ast.AssignStmt); ok && types.ExprString(set.Lhs[len(set.Lhs)-1]) == "err" {
			source = source[:set.End()-1] + "; check(err)" + source[set.End()-1:]
		}
	}
	return source[len(head) : len(source)-1]
}

func TestManualsGoRuns(t *testing.T) {
	t.Parallel()
	p, dir := startPlane(t), t.TempDir()
	onLoopback := strings.NewReplacer(
		"redis://localhost:6379", testenv.StartRedis(t).URL(), "redis://localhost", testenv.StartRedis(t).URL(), "control:8082", p.address,
		"http://10.0.0.1:8080", p.url, "http://10.0.0.2:8080", p.url, "/var/lib/myapp/weir", dir, `http.ListenAndServe(":8000", `, "serveOnce(",
		// A busy machine must not turn an example into an outage.
		"weir.Config{", "weir.Config{StoreTimeout: time.Minute, ", "weir.Remote{", "weir.Remote{Timeout: time.Minute,", "rediscache.Options{", "rediscache.Options{Timeout: time.Minute, ",
	)
	program := sections(t, "go.txtar")["main.go"]
	for _, page := range manualPages(t) {
		for _, e := range examplesOf(t, page, "go") {
			place := "// " + e.name + "\n"
			testenv.Equal(t, "go.txtar has a place for "+e.name, strings.Contains(program, place), true)
			program = strings.Replace(program, place, onLoopback.Replace(withChecks(t, e)), 1)
		}
	}
	testenv.Equal(t, "a place with no example", strings.Contains(program, ".md "), false)

	// Inside the module, it reuses what was compiled for the tests.
	inModule, binary := must(filepath.Abs("testdata/manual/main.go"))(t), filepath.Join(dir, "examples")
	overlay := must(json.Marshal(map[string]any{"Replace": map[string]string{inModule: testenv.File(t, "main.go", program)}}))(t)
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-overlay", testenv.File(t, "overlay.json", string(overlay)), "-o", binary, inModule).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	run := exec.CommandContext(t.Context(), binary)
	run.Dir, run.Env = dir, []string{"WEIR_CONTROL_TOKEN=" + p.token("app", "node"), "GORACE=" + raceOptions}
	if output, err := run.CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
}
