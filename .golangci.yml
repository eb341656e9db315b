version: "2"
linters:
  default: standard
  enable: [bodyclose, depguard, durationcheck, errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam, usestdlibvars]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    depguard:
      rules:
        # Each folder of internal/ may import only those before it in this order:
        # base, limit, api, cache, queue, llm, agent, control, gateway, frontend, tools, app.
        layer-base:
          files: ["**/internal/base/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: base may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
        layer-limit:
          files: ["**/internal/limit/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: limit may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
        layer-api:
          files: ["**/internal/api/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: api may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
        layer-cache:
          files: ["**/internal/cache/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: cache may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
        layer-queue:
          files: ["**/internal/queue/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: queue may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
        layer-llm:
          files: ["**/internal/llm/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: llm may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
        layer-agent:
          files: ["**/internal/agent/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: agent may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
            - github.com/weirhq/weir/internal/agent
        layer-control:
          files: ["**/internal/control/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: control may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
            - github.com/weirhq/weir/internal/agent
            - github.com/weirhq/weir/internal/control
        layer-gateway:
          files: ["**/internal/gateway/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: gateway may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
            - github.com/weirhq/weir/internal/agent
            - github.com/weirhq/weir/internal/control
            - github.com/weirhq/weir/internal/gateway
        layer-frontend:
          files: ["**/internal/frontend/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: frontend may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
            - github.com/weirhq/weir/internal/agent
            - github.com/weirhq/weir/internal/control
            - github.com/weirhq/weir/internal/gateway
            - github.com/weirhq/weir/internal/frontend
        layer-tools:
          files: ["**/internal/tools/**", "!$test"]
          list-mode: lax
          deny: [{pkg: github.com/weirhq/weir/internal, desc: tools may import only the layers before it}]
          allow:
            - github.com/weirhq/weir/internal/base
            - github.com/weirhq/weir/internal/limit
            - github.com/weirhq/weir/internal/api
            - github.com/weirhq/weir/internal/cache
            - github.com/weirhq/weir/internal/queue
            - github.com/weirhq/weir/internal/llm
            - github.com/weirhq/weir/internal/agent
            - github.com/weirhq/weir/internal/control
            - github.com/weirhq/weir/internal/gateway
            - github.com/weirhq/weir/internal/frontend
            - github.com/weirhq/weir/internal/tools
        # Inside limit the order is algorithm, store, policy, region, engine.
        algorithm:
          files: ["**/internal/limit/algorithm/**", "!$test"]
          list-mode: strict
          allow: [$gostd]
        store:
          files: ["**/internal/limit/store/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit/policy, desc: a store knows no policy}
            - {pkg: github.com/weirhq/weir/internal/limit/region, desc: regions wrap a store}
            - {pkg: github.com/weirhq/weir/internal/limit/engine, desc: the engine calls the store}
        policy:
          files: ["**/internal/limit/policy/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit/region, desc: regions read the policy}
            - {pkg: github.com/weirhq/weir/internal/limit/engine, desc: the engine reads the policy}
        region:
          files: ["**/internal/limit/region/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit/engine, desc: the engine calls the regions}
        engine-parts:
          files: ["**/internal/limit/{decision,ticket,transaction,storestack,failover,shadow,redeem,waitqueue}/**", "**/internal/api/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit/engine, desc: take the data types from limit/decision}
        jobs:
          files: ["**/internal/queue/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/limit, desc: a worker gets its pace through jobs.Pacer}
        gateway-status:
          files: ["**/internal/frontend/**", "**/internal/app/{cli,telemetry}/**", "!$test"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/gateway$, desc: take the status types from api/gatewayapi}
        standalone:
          files: ["**/breaker/**", "**/fallback/**", "!$test"]
          list-mode: strict
          allow: [$gostd]
        model:
          files: ["**/e2e/robustness/model/**", "**/e2e/robustness/history/**"]
          list-mode: strict
          allow: [$gostd, github.com/weirhq/weir/e2e/robustness/history]
        examples:
          files: ["**/examples/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal, desc: users cannot import it}
        wiring:
          files: ["!**/cmd/**", "!**/internal/app/**", "!**/e2e/**", "!**/bench/**"]
          deny:
            - {pkg: github.com/weirhq/weir/internal/app, desc: only the command starts a node}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports, golines]
  settings:
    goimports:
      local-prefixes: [github.com/weirhq/weir]
    golines:
      max-len: 120
      reformat-tags: false
      chain-split-dots: false
  exclusions:
    # A table of test cases reads best with one case on a line.
    paths: ['_test\.go$']
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
