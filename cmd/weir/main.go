// Command weir runs a Weir rate limiter node, and provides the tools to operate one. Run `weir
// help` for the list of subcommands.
package main

import (
	"os"
	_ "time/tzdata" // a policy's timezone must work on a machine that has no time zone database

	"github.com/weirhq/weir/internal/app/cli"
)

func main() { os.Exit(cli.Main()) }
