upstreams:
  shop:
    url: http://127.0.0.1:9000
    timeout: 2s
    breaker: {error_ratio: 50%, min_calls: 10, window: 10s, open_for: 5s, probes: 3}
  shop-backup: {url: "http://127.0.0.1:9001"}

routes: # the first match wins
  - name: products
    match: {path: /products/*}
    upstream: shop
    cache: {ttl: 30s, stale_for: 1h}
    on_limit: fallback
    fallback:
      stale: true
      backup: shop-backup
      static: {status: 200, content_type: application/json, body: '{"items": []}'}
  - {name: orders, match: {path: /orders, method: POST}, upstream: shop, queue: {rate: 2000/s}}
  - {name: rest, upstream: shop}
