# A Weir policy. `weir validate` checks it and says what each limit allows, and
# `weir policy apply` or `weir serve --policy` puts it in force.
version: 1
owner: platform   # whom to ask about a limit that names no owner of its own

limits:
  # A request is admitted only if every limit that applies to it has room.

  # Each user may send 5 requests at once, and then one a second. A request
  # without a user is counted by its ip.
  - name: per-user
    per: [user]
    rate: 60/min
    burst: 5
    overrides:
      - {match: {plan: pro}, rate: 600/min, burst: 100}

  # Only failed logins count. Report the status to /v1/finish with the ticket.
  # - name: bad-logins
  #   match: {path: /login, method: POST}
  #   per: [login]
  #   rate: 5/15min
  #   count_if: {status: [401, 403]}

  # Three exports at a time for each tenant.
  # - name: exports
  #   match: {path: "/reports/{report}/export"}
  #   per: [tenant]
  #   concurrency: 3

  # A quota for each calendar month, on requests that carry a cost in tokens.
  # - name: monthly-tokens
  #   per: [tenant]
  #   unit: tokens
  #   rate: 5M/month
  #   timezone: Europe/Berlin

  # A limit in shadow reports whom it would deny, and denies no one.
  # - {name: crawlers, per: [ip], rate: 20/s, algorithm: sliding_log, shadow: true}

# exemptions:
#   - name: acme-import
#     match: {tenant: acme}
#     limits: [per-user]
#     reason: data import
#     expires: 2030-01-15T00:00:00Z

# The baseline takes requests that no enforced limit applies to.
# baseline: {per: [ip], rate: 100/s}
