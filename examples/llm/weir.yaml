owner: platform
units: {usd: {decimals: 6}}
attributes:
  api_key: {header: Authorization, secret: true}
lookup: {by: api_key, file: keys.csv, unknown: deny}

limits:
  - {name: user-tokens, per: [tenant, user], unit: tokens, rate: 100k/min}
  - {name: chat-output, match: {path: /v1/chat/completions}, unit: output_tokens, rate: 1M/hour}
  - {name: spend, per: [tenant], unit: usd, rate: 500/month}
  - {name: streams, per: [tenant], concurrency: 20}
