.PHONY: build test lint servers bench

TOOLS := $(CURDIR)/.tools
LINT_VERSION := v2.15.0
LINT := $(TOOLS)/golangci-lint-$(LINT_VERSION)/golangci-lint
export PATH := $(PATH):/usr/sbin:$(TOOLS)/bin

build:
	go build -o weir ./cmd/weir

servers:
	scripts/install-servers

# Here a test that lacks its server fails, where plain `go test` skips it.
# The second run has the tests that the race detector would upset, and the third the providers' SDKs.
test: servers
	WEIR_TEST_REQUIRE_SERVERS=1 go test -race -timeout 15m ./...
	go test -run Allocates .
	cd e2e/sdk && go test ./...

lint: $(LINT)
	go vet ./...
	$(LINT) run
	cd bench && go vet ./... && $(LINT) run
	cd e2e/sdk && go vet ./... && $(LINT) run

$(LINT):
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

bench: servers
	cd bench && go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 30m
