package e2e

import (
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weirhq/weir/internal/app/cli"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

var update = flag.Bool("update", false, "add what is new to api.txt")

const listingPath = "../api.txt"

type listing map[string]bool

func (l listing) add(parts ...any) {
	l[strings.Join(strings.Fields(fmt.Sprintln(parts...)), " ")] = true
}

// TestPublicSurface lets api.txt only grow, since users' programs rely on each of its lines.
func TestPublicSurface(t *testing.T) {
	t.Parallel()
	now := listing{}
	now.addPackages(t)
	now.addCommand(cli.Commands())
	now.addRoutes(t)
	now.addMetrics(t)
	now.addFileKeys(t)
	now.addHeaders(t)
	promised := strings.Split(strings.TrimSpace(readText(t, listingPath)), "\n")
	for _, line := range promised {
		if !now[line] && line != "" {
			t.Errorf("this is promised, and is gone or has changed: %s", line)
		}
		delete(now, line)
	}
	added := slices.Sorted(maps.Keys(now))
	if *update {
		all := slices.Sorted(slices.Values(append(promised, added...)))
		testenv.Equal(t, "writing", os.WriteFile(listingPath, []byte(strings.TrimSpace(strings.Join(all, "\n"))+"\n"), 0o644), nil)
	} else if len(added) > 0 {
		t.Errorf("these are new. To promise them for good, run go test -C e2e -run Surface -update\n%s", strings.Join(added, "\n"))
	}
}

func readText(t *testing.T, path string) string {
	t.Helper()
	return string(must(os.ReadFile(path))(t))
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func (l listing) addPackages(t *testing.T) {
	testenv.Equal(t, "walking", fs.WalkDir(os.DirFS(".."), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && regexp.MustCompile(`^(internal|cmd|e2e|bench|examples|dist|\..+)$`).MatchString(path):
			return fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			file := must(parser.ParseFile(token.NewFileSet(), filepath.Join("..", path), nil, 0))(t)
			ast.FileExports(file)
			for _, declaration := range file.Decls {
				l.addDeclaration("go "+filepath.ToSlash(filepath.Join("weir", filepath.Dir(path))), declaration)
			}
		}
		return nil
	}), nil)
}

// typesOf leaves out the names of parameters, which no caller relies on.
func typesOf(fields *ast.FieldList) string {
	if fields == nil {
		return ""
	}
	var all []string
	for _, field := range fields.List {
		all = append(all, slices.Repeat([]string{types.ExprString(field.Type)}, max(len(field.Names), 1))...)
	}
	return "(" + strings.Join(all, ", ") + ")"
}

func (l listing) addDeclaration(in string, declaration ast.Decl) {
	if f, ok := declaration.(*ast.FuncDecl); ok {
		if receiver := typesOf(f.Recv); receiver == "" || ast.IsExported(strings.TrimLeft(receiver, "(*")) {
			l.add(in, "func", receiver, f.Name.Name+typesOf(f.Type.TypeParams)+typesOf(f.Type.Params), typesOf(f.Type.Results))
		}
		return
	}
	group, repeated := declaration.(*ast.GenDecl), ""
	for i, spec := range group.Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			name := spec.Name.Name + typesOf(spec.TypeParams)
			record, isStruct := spec.Type.(*ast.StructType)
			if !isStruct {
				l.add(in, "type", name, types.ExprString(spec.Type))
				continue
			}
			l.add(in, "type", name, "struct")
			for _, field := range record.Fields.List {
				for _, fieldName := range field.Names {
					l.add(in, "type", name, "field", fieldName, types.ExprString(field.Type))
				}
			}
		case *ast.ValueSpec:
			if group.Tok == token.CONST && spec.Values != nil {
				repeated = types.ExprString(spec.Type) + " = " + types.ExprString(spec.Values[0])
			}
			for _, name := range spec.Names {
				l.add(in, group.Tok, name, strings.TrimPrefix(strings.Replace(repeated, "iota", fmt.Sprint(i), 1), "(ast: <nil>)"))
			}
		}
	}
}

func (l listing) addCommand(cmd *cobra.Command) {
	for _, name := range append([]string{cmd.Name()}, cmd.Aliases...) {
		l.add("command", strings.TrimSuffix(cmd.CommandPath(), cmd.Name())+name)
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		var usual string
		if !slices.Contains([]string{"", "0", "0s", "false", "[]"}, f.DefValue) {
			usual = "default " + f.DefValue
		}
		for kind := range strings.SplitSeq(f.Value.Type(), "|") {
			l.add("command", cmd.CommandPath(), "--"+f.Name, kind, usual)
		}
	})
	for _, inner := range cmd.Commands() {
		l.addCommand(inner)
	}
}

// addRoutes reads the description that other tests hold each route and answer to.
func (l listing) addRoutes(t *testing.T) {
	api := must(openapi3.NewLoader().LoadFromFile("../internal/frontend/httpapi/openapi.yaml"))(t)
	for name, schema := range api.Components.Schemas {
		l.addSchema("json "+name, &openapi3.SchemaRef{Value: schema.Value})
	}
	for path, item := range api.Paths.Map() {
		for method, operation := range item.Operations() {
			route := "route " + method + " " + path
			for _, p := range slices.Concat(item.Parameters, operation.Parameters) {
				l.add(route, p.Value.In, p.Value.Name)
			}
			if body := operation.RequestBody; body != nil {
				for _, media := range body.Value.Content {
					l.addSchema(route+" body", media.Schema)
				}
			}
			for status, response := range operation.Responses.Map() {
				for header := range response.Value.Headers {
					l.add(route, status, "header", header)
				}
				for _, media := range response.Value.Content {
					l.addSchema(route+" "+status, media.Schema)
				}
			}
			l.add(route)
		}
	}
}

func (l listing) addSchema(at string, schema *openapi3.SchemaRef) {
	if schema == nil || strings.HasSuffix(schema.Ref, "/Problem") {
		return
	}
	if schema.Ref != "" {
		l.add(at, filepath.Base(schema.Ref))
		return
	}
	s := schema.Value
	for _, kind := range s.Type.Slice() {
		if kind != "object" && kind != "array" || len(s.Properties) == 0 && s.Items == nil {
			l.add(at, kind)
		}
	}
	for _, value := range s.Enum {
		l.add(at, "=", value)
	}
	for name, property := range s.Properties {
		l.addSchema(at+"."+name, property)
	}
	for _, part := range slices.Concat(s.AllOf, s.OneOf, s.AnyOf) {
		l.addSchema(at, part)
	}
	l.addSchema(at+"[]", s.Items)
	l.addSchema(at+".*", s.AdditionalProperties.Schema)
}

// addMetrics reads the tables that another test holds a node's metrics to.
func (l listing) addMetrics(t *testing.T) {
	quoted := regexp.MustCompile("`([a-z_]+)`")
	for line := range strings.Lines(readText(t, "../docs/operations/metrics.md")) {
		if cells := strings.Split(line, "|"); strings.HasPrefix(line, "| `weir_") {
			for _, name := range quoted.FindAllStringSubmatch(cells[1], -1) {
				l.add("metric", name[1], strings.NewReplacer("`", "", ",", "").Replace(cells[2]))
			}
		}
	}
	for _, name := range regexp.MustCompile(`weir_envoy_\w+`).FindAllString(readText(t, "../docs/frontends/envoy.md"), -1) {
		l.add("metric", name)
	}
}

// addHeaders takes Weir's own from the code, since the gateway's are in no description.
func (l listing) addHeaders(t *testing.T) {
	header := regexp.MustCompile(`"((?:Weir|X-RateLimit)-[A-Za-z-]+|/_weir/\w+/)"`)
	err := filepath.WalkDir("../internal", func(file string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(file, ".go") && !strings.HasSuffix(file, "_test.go") {
			for _, name := range header.FindAllStringSubmatch(readText(t, file), -1) {
				l.add("http", name[1])
			}
		}
		return err
	})
	testenv.Equal(t, "reading the source", err, nil)
}

// Each has ? for a map of that kind.
var (
	policyMaps = map[string]string{
		"top": "?", "limit": "limits: [?]", "baseline": "baseline: ?", "exemption": "exemptions: [?]", "unit": "units: {u: ?}", "attribute": "attributes: {a: ?}", "jwt": "jwt: ?", "lookup": "lookup: ?",
		"count_if": "limits: [{rate: 1/s, count_if: ?}]", "override": "limits: [{rate: 1/s, overrides: [?]}]", "guarantee": "limits: [{rate: 1/s, guarantee: ?}]",
		"reserve": "limits: [{rate: 1/s, reserve: [?]}]", "regions": "limits: [{rate: 1/s, regions: ?}]",
	}
	gatewayMaps = map[string]string{
		"top": "?", "upstream": "upstreams: {u: ?}", "breaker": "upstreams: {u: {breaker: ?}}", "adaptive": "upstreams: {u: {adaptive: ?}}", "tls": "upstreams: {u: {url: 'https://u', tls: ?}}",
		"route": "routes: [?]", "cache": "routes: [{cache: ?}]", "valid_ids": "routes: [{cache: {valid_ids: ?}}]", "queue": "routes: [{queue: ?}]",
		"fallback": "routes: [{fallback: ?}]", "static": "routes: [{fallback: {static: ?}}]", "llm": "routes: [{llm: ?}]", "llm.fallback": "routes: [{llm: {fallback: [?]}}]",
		"prices": "routes: [{llm: {prices: ?}}]", "prices.model": "routes: [{llm: {prices: {models: {m: ?}}}}]",
	}
)

// keysOf asks the parser itself, whose answer to a key that is like no other lists those that it takes.
func keysOf(t *testing.T, parse func([]byte) error, file string) []string {
	err := parse([]byte(strings.Replace(file, "?", "{zzzzzzzzzzzzzzzz: 1}", 1)))
	listed := regexp.MustCompile(`zzzz.*", of ([a-z0-9_, ]+)`).FindStringSubmatch(fmt.Sprint(err))
	if listed == nil {
		t.Fatalf("%s lists no keys: %v", file, err)
	}
	return slices.Sorted(strings.SplitSeq(listed[1], ", "))
}

func parsePolicy(source []byte) error {
	_, err := policy.Parse(source)
	return err
}

func parseGateway(source []byte) error {
	_, err := config.Parse("", source)
	return err
}

func (l listing) addFileKeys(t *testing.T) {
	for kind, file := range policyMaps {
		for _, key := range keysOf(t, parsePolicy, file) {
			l.add("policy", kind, key)
		}
	}
	for kind, file := range gatewayMaps {
		for _, key := range keysOf(t, parseGateway, file) {
			l.add("gateway", kind, key)
		}
	}
}
