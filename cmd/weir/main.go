// Command weir runs a rate limiter node, and the tools around one.
package main

import (
	"os"
	_ "time/tzdata" // a policy's timezone must work on a machine without the database

	"github.com/weirhq/weir/internal/app/cli"
)

func main() { os.Exit(cli.Main()) }
