module github.com/weirhq/weir

go 1.26.0

require (
	github.com/agnivade/levenshtein v1.2.2
	github.com/cespare/xxhash/v2 v2.3.0
	github.com/gofrs/flock v0.13.2
	github.com/redis/rueidis v1.0.80
	github.com/tinylib/msgp v1.6.5
	go.yaml.in/yaml/v4 v4.0.0
)

require (
	github.com/philhofer/fwd v1.2.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)
