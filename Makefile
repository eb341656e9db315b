.PHONY: build dist test test-install test-limits robustness robustness-release soak fuzz lint servers bench

TOOLS := $(CURDIR)/.tools
LINT_VERSION := 2.12.2
LINT_DIR := $(TOOLS)/golangci-lint-$(LINT_VERSION)
LINT := $(LINT_DIR)/bin/golangci-lint
# A cache that is shared with another checkout has that one's paths, and then loses nolint comments.
export GOLANGCI_LINT_CACHE := $(TOOLS)/lint-cache
export PATH := $(PATH):/usr/sbin:$(TOOLS)/bin

build:
	go build -o weir ./cmd/weir

dist:
	scripts/dist

servers:
	scripts/install-servers

# Tests and linters compile alike, and so only once. Some generated code is left without the race detector, for speed.
# List no package that instantiates a generic type of sync: the linker may give its copy to all, and false races follow.
UNWATCHED := modernc.org/libc modernc.org/sqlite/lib github.com/twmb/franz-go/pkg/kmsg
UNOPTIMISED := github.com/openai github.com/anthropics github.com/tiktoken-go github.com/chromedp
CHECKED := GOFLAGS="$$(go env GOFLAGS) -race -gcflags=all=-dwarf=false \
	$(UNWATCHED:%='-gcflags=%/...=-dwarf=false -race=false') $(UNOPTIMISED:%='-gcflags=%/...=-dwarf=false -N -l')"

# Here a test that lacks its server fails, where plain `go test` skips it.
# The second run has the tests that the race detector would upset, and the third the providers' SDKs.
test: servers
	@$(CHECKED) WEIR_TEST_REQUIRE_SERVERS=1 go test -vet=off -timeout 15m ./...
	@go test -vet=off -gcflags=all=-dwarf=false -run Allocates .
	@cd e2e/sdk && $(CHECKED) go test -vet=off ./...

# Each of these takes too long for every change.
test-install: servers
	go test -v -timeout 30m ./e2e -run TestInstall -install

test-limits:
	go test -v -timeout 30m ./e2e -run TestInputLimits -limits

robustness: servers
	@$(CHECKED) go test -vet=off -v -timeout 0 ./e2e/robustness -run TestLong -long $(or $(LONG),15m) -seed $(or $(SEED),0)

# The last release has every fault in TestPastFaults. This passes only if the suite catches them all there.
LAST_RELEASE := 9eac37b
RELEASE_DIR := $(TOOLS)/weir-$(LAST_RELEASE)

robustness-release: servers $(RELEASE_DIR)/weir
	go test -count 1 -v ./e2e/robustness -run 'TestPastFaults/$(FAULT)' -weir $(RELEASE_DIR)/weir -want-caught

$(RELEASE_DIR)/weir:
	mkdir -p $(RELEASE_DIR)/source
	git archive $(LAST_RELEASE) | tar xf - -C $(RELEASE_DIR)/source
	cd $(RELEASE_DIR)/source && go build -buildvcs=false -o $@ ./cmd/weir
	rm -r $(RELEASE_DIR)/source

soak: servers
	@$(CHECKED) go test -vet=off -v -timeout 0 ./e2e/robustness -run TestSoak -soak $(or $(SOAK),15m) -seed $(or $(SEED),0)

fuzz:
	scripts/fuzz '$(FUZZ)'

lint: $(LINT)
	@set -e; for module in . bench e2e/sdk; do echo "lint $$module"; (cd $$module && $(CHECKED) go vet ./... && $(CHECKED) $(LINT) run); done

# conda-forge's build saves some minutes of compiling.
$(LINT):
	command -v micromamba >/dev/null && micromamba create -qy -p $(LINT_DIR) -c conda-forge golangci-lint=$(LINT_VERSION) || \
		GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

bench: servers
	cd bench && go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 90m
