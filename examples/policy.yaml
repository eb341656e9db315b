# The policy that the proxy examples go with: weir serve --policy examples/policy.yaml
# The proxy runs on this machine, so Weir may believe its X-Forwarded-For.
trusted_proxies: [127.0.0.1]

limits:
  - {name: api, match: {path: /api/*}, per: [ip], rate: 3/min}
