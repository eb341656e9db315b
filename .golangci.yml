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
          files: ["**/internal/limit/algorithm/**"]
          list-mode: strict
          allow: [$gostd]
        store:
          files: ["**/internal/limit/store/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit/policy, desc: a store knows no policy}
            - {pkg: github.com/weirhq/weir/internal/limit/engine, desc: the engine calls the store}
        alone:
          files: ["**/breaker/**", "**/fallback/**", "!$test"]
          list-mode: strict
          allow: [$gostd]
        engine:
          files: ["**/internal/limit/engine/**", "**/internal/limit/policy/**", "**/internal/limit/store/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/api/wire, desc: the engine knows no way in}
            - {pkg: github.com/weirhq/weir/internal/front, desc: the engine knows no way in}
        follow:
          files: ["**/internal/agent/follow/**", "**/internal/api/fleet/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/control, desc: a following node links no SQL}
        model:
          files: ["**/e2e/robustness/model/**", "**/e2e/robustness/history/**"]
          list-mode: strict
          allow: [$gostd, github.com/weirhq/weir/e2e/robustness/history]
        wiring:
          files: ["!**/cmd/**", "!**/internal/app/cli/**", "!**/e2e/**", "!**/bench/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/app/server, desc: only the command starts a node}
            - {pkg: github.com/weirhq/weir/internal/app/cli$, desc: only main runs the command}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
