owner: platform

# The demo's traffic comes from this machine, which plays the proxy that has checked who is calling.
trusted_proxies: [127.0.0.1]
attributes:
  tenant: {header: X-Tenant, from: proxy}
  user: {header: X-User, from: proxy}

limits:
  # No tenant may take more than its part of the shop.
  - name: per-tenant
    per: [tenant]
    rate: 60/s
    burst: 120

  - name: search
    match: {path: /search}
    per: [tenant, user]
    rate: 10/s
    burst: 20

  # In shadow, it reports whom it would deny, and denies no one.
  - name: orders
    match: {path: /orders, method: POST}
    per: [tenant]
    rate: 300/min
    burst: 20
    shadow: true
