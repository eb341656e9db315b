package testenv

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// A header such as `if mu.Unlock(); done` hides a side effect.
func TestHeadersOnlyDeclare(t *testing.T) { checkRepository(t, hiddenStatements, true) }

func TestExportedNamesAreDocumented(t *testing.T) { checkRepository(t, undocumentedNames, false) }

// styleRule calls report for each place in the file that breaks it.
type styleRule func(file *ast.File, report func(at ast.Node, problem string))

// checkRepository applies the rule to the Go source of every module.
func checkRepository(t *testing.T, rule styleRule, withTests bool) {
	const root = "../.."
	files := token.NewFileSet()
	NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != root && (entry.Name()[0] == '.' || entry.Name() == "testdata" || entry.Name() == "node_modules"):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || !withTests && strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(files, path, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err == nil && !ast.IsGenerated(file) {
			rule(file, func(at ast.Node, problem string) {
				t.Errorf("%s: %s", strings.TrimPrefix(files.Position(at.Pos()).String(), root+"/"), problem)
			})
		}
		return err
	}))
}

func hiddenStatements(file *ast.File, report func(ast.Node, string)) {
	for node := range ast.Preorder(file) {
		var init ast.Stmt
		switch node := node.(type) {
		case *ast.IfStmt:
			init = node.Init
		case *ast.SwitchStmt:
			init = node.Init
		case *ast.TypeSwitchStmt:
			init = node.Init
		}
		if assignment, ok := init.(*ast.AssignStmt); init != nil && (!ok || assignment.Tok != token.DEFINE) {
			report(init, "move this statement out of the header, which may only declare with :=")
		}
	}
}

// undocumentedNames leaves out the methods of unexported types, as go doc does. In a block of
// constants or variables, the block's comment serves for the names that have none of their own.
func undocumentedNames(file *ast.File, report func(ast.Node, string)) {
	check := func(name *ast.Ident, doc *ast.CommentGroup) {
		// Go's convention allows an article before the name.
		start := regexp.MustCompile(`^(An? )?` + name.Name + `[ ,]`)
		if name.IsExported() && (!start.MatchString(doc.Text()) || !endsInPeriod(doc)) {
			report(name, name.Name+" needs a doc comment that starts with its name and ends in a period")
		}
	}
	for _, declaration := range file.Decls {
		if function, ok := declaration.(*ast.FuncDecl); ok {
			if function.Recv == nil || hasExportedReceiver(function) {
				check(function.Name, function.Doc)
			}
			continue
		}
		group := declaration.(*ast.GenDecl)
		docOf := func(own *ast.CommentGroup) *ast.CommentGroup {
			if group.Lparen.IsValid() {
				return own
			}
			return group.Doc
		}
		for _, spec := range group.Specs {
			switch spec := spec.(type) {
			case *ast.ValueSpec:
				if doc := docOf(spec.Doc); doc != nil || !endsInPeriod(group.Doc) {
					check(spec.Names[0], doc)
				}
			case *ast.TypeSpec:
				check(spec.Name, docOf(spec.Doc))
				if methods, ok := spec.Type.(*ast.InterfaceType); ok && spec.Name.IsExported() {
					for _, method := range methods.Methods.List {
						for _, name := range method.Names {
							check(name, method.Doc)
						}
					}
				}
			}
		}
	}
}

func hasExportedReceiver(method *ast.FuncDecl) bool {
	for node := range ast.Preorder(method.Recv.List[0].Type) {
		if name, ok := node.(*ast.Ident); ok {
			return name.IsExported()
		}
	}
	return false
}

// lastSentence matches a final period, or a colon or period that only an indented example follows.
var lastSentence = regexp.MustCompile(`(\.|[.:]\n(\n|\t.*)+)\n$`)

func endsInPeriod(doc *ast.CommentGroup) bool { return lastSentence.MatchString(doc.Text()) }

func TestStyleRulesFindTheirFaults(t *testing.T) {
	for source, want := range map[string]int{
		"func f() { if err := g(); err != nil {} }":                             0,
		"func f() { if err = g(); err != nil {} else if n++; n > 1 {} }":        2,
		"func f() { switch g(); {}; switch g(); v.(type) {} }":                  2,
		"// F runs.\nfunc F() {}\nfunc (t *t[K]) M() {}":                        0,
		"// F runs:\n//\n//\tF()\nfunc F() {}":                                  0,
		"// F runs\nfunc F() {}\n// Go runs.\nfunc G() {}\nfunc (*T[K]) M() {}": 3,
		"// I is.\ntype I interface {\nio.Closer\nM()\n}":                       1,
		"// The kinds.\nconst (\nA = 1\n// Wrong.\nB = 2\n)\nvar V int":         2,
	} {
		file := Must[*ast.File](t)(parser.ParseFile(token.NewFileSet(), "", "package p\n"+source, parser.ParseComments))
		got := 0
		hiddenStatements(file, func(ast.Node, string) { got++ })
		undocumentedNames(file, func(ast.Node, string) { got++ })
		Equal(t, fmt.Sprintf("the faults in %q", source), got, want)
	}
}
