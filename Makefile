.PHONY: build dist unit test test-install test-limits robustness robustness-release soak fuzz lint lint-console tidy servers bench

# e2e and bench are modules of their own, so that the product's go.mod has only what the product needs.
MODULES := . e2e e2e/sdk bench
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

# The tests that are quick and start no server. With -short, the others skip themselves.
# Many of them mostly wait, so more run at once than there are cores.
unit:
	go test -short -vet=off -count=1 -parallel 8 ./...
	go test -C e2e -short -vet=off -count=1 ./robustness/history ./robustness/model

# A test that lacks its server is skipped by name, but in CI it fails.
ifeq ($(CI),true)
export WEIR_TEST_REQUIRE_SERVERS := 1
endif

# The second run has the tests that the race detector would upset.
test: servers
	@$(CHECKED) go test -vet=off -timeout 15m ./...
	@go test -vet=off -gcflags=all=-dwarf=false -run 'Allocates|HeldCallersBacklog' . ./internal/queue/jobs
	@set -e; for module in $(filter-out .,$(MODULES)); do $(CHECKED) go test -C $$module -vet=off -timeout 15m ./...; done

# Each of these takes too long for every change.
test-install: servers
	go test -C e2e -v -timeout 30m . -run TestInstall -install

test-limits:
	go test -C e2e -v -timeout 30m . -run TestInputLimits -limits

robustness: servers
	@$(CHECKED) go test -C e2e -vet=off -v -timeout 0 ./robustness -run TestLong -long $(or $(LONG),15m) -seed $(or $(SEED),0)

# The last release has every fault in TestPastFaults. This passes only if the suite catches them all there.
LAST_RELEASE := 9eac37b
RELEASE_DIR := $(TOOLS)/weir-$(LAST_RELEASE)

robustness-release: servers $(RELEASE_DIR)/weir
	go test -C e2e -count 1 -v ./robustness -run 'TestPastFaults/$(FAULT)' -weir $(RELEASE_DIR)/weir -want-caught

$(RELEASE_DIR)/weir:
	mkdir -p $(RELEASE_DIR)/source
	git archive $(LAST_RELEASE) | tar xf - -C $(RELEASE_DIR)/source
	cd $(RELEASE_DIR)/source && go build -buildvcs=false -o $@ ./cmd/weir
	rm -r $(RELEASE_DIR)/source

soak: servers
	@$(CHECKED) go test -C e2e -vet=off -v -timeout 0 ./robustness -run TestSoak -soak $(or $(SOAK),15m) -seed $(or $(SEED),0)

fuzz:
	scripts/fuzz '$(FUZZ)'

# golangci-lint formats no test, so that a table can keep one case on a line. gofmt checks the tests.
lint: lint-console $(LINT)
	@unformatted=$$("$$(go env GOROOT)/bin/gofmt" -l $$(find . -name '.?*' -prune -o -name node_modules -prune -o -name '*.go' -print)) || exit; \
		[ -z "$$unformatted" ] || { echo "gofmt would change:"; echo "$$unformatted"; exit 1; }
	@set -e; for module in $(MODULES); do echo "lint $$module"; (cd $$module && $(CHECKED) go vet ./... && $(CHECKED) $(LINT) run); done

# Prettier, ESLint and tsc check the console's JavaScript. Without Node.js that is skipped, but in CI it fails.
CONSOLE := internal/frontend/console

lint-console:
	@if command -v node >/dev/null && command -v npm >/dev/null; then \
		echo "lint $(CONSOLE)/web"; \
		$(MAKE) -s $(CONSOLE)/node_modules/go.mod && cd $(CONSOLE) && npm run --silent lint; \
	elif [ "$(CI)" = true ]; then \
		echo "lint-console needs Node.js and npm, and CI may not skip it" >&2; exit 1; \
	else \
		echo "SKIP lint-console: it needs Node.js and npm"; \
	fi

# One of the npm packages has Go source in it. An empty go.mod keeps that out of ./..., and dates the install.
$(CONSOLE)/node_modules/go.mod: $(CONSOLE)/package.json $(CONSOLE)/package-lock.json
	cd $(CONSOLE) && npm ci --no-audit --no-fund
	touch $@

# The other modules import the product, so a change to its dependencies reaches their go.mod too.
tidy:
	@set -e; for module in $(MODULES); do go mod tidy -C $$module; done

# conda-forge's build saves some minutes of compiling.
$(LINT):
	command -v micromamba >/dev/null && micromamba create -qy -p $(LINT_DIR) -c conda-forge golangci-lint=$(LINT_VERSION) || \
		GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

bench: servers
	cd bench && go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 90m
