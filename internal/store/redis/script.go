package redis

import (
	"embed"
	"strings"
)

//go:embed lua/*.lua
var luaFiles embed.FS

// scriptSource joins the Lua files, each after those that it uses.
func scriptSource() string {
	var source strings.Builder
	for _, name := range []string{"prelude", "buckets", "windows", "sliding_log", "permits", "notes", "tickets", "hashes", "steps"} {
		text, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source.Write(text)
	}
	return source.String()
}
