upstreams:
  shop:
    url: BACKEND
    timeout: 1s
    breaker: {error_ratio: 50%, min_calls: 20, window: 5s, open_for: 3s, probes: 3}

routes:
  - name: products
    match: {path: /products/*}
    upstream: shop
    cache: {ttl: 5s, stale_for: 10min, public: true}
    fallback: {stale: true}
  - name: search
    match: {path: /search}
    upstream: shop
    fallback:
      static: {status: 200, content_type: application/json, body: '{"results": []}'}
  - {name: orders, match: {path: /orders, method: POST}, upstream: shop, queue: {rate: 50/s}}
