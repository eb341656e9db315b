version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, durationcheck, errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam, usestdlibvars]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    # Imports run one way: cli, server, fronts, engine, policy, store, algorithm.
    depguard:
      rules:
        algorithm:
          files: ["**/internal/algorithm/**"]
          list-mode: strict
          allow: [$gostd]
        store:
          files: ["**/internal/store/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/policy, desc: a store knows no policy}
            - {pkg: github.com/weirhq/weir/internal/engine, desc: the engine calls the store}
        alone:
          files: ["**/breaker/**", "**/fallback/**", "!$test"]
          list-mode: strict
          allow: [$gostd]
        engine:
          files: ["**/internal/engine/**", "**/internal/policy/**", "**/internal/store/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/wire, desc: the engine knows no way in}
            - {pkg: github.com/weirhq/weir/internal/front, desc: the engine knows no way in}
        follow:
          files: ["**/internal/follow/**", "**/internal/fleet/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/control, desc: a following node links no SQL}
        model:
          files: ["**/e2e/robustness/model/**", "**/e2e/robustness/history/**"]
          list-mode: strict
          allow: [$gostd, github.com/weirhq/weir/e2e/robustness/history]
        wiring:
          files: ["!**/cmd/**", "!**/internal/cli/**", "!**/e2e/**", "!**/bench/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/server, desc: only the command starts a node}
            - {pkg: github.com/weirhq/weir/internal/cli$, desc: only main runs the command}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
