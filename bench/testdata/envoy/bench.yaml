domain: bench
descriptors:
  - {key: a, rate_limit: {unit: year, requests_per_unit: 4000000000}}
  - {key: b, rate_limit: {unit: year, requests_per_unit: 4000000000}}
  - {key: c, rate_limit: {unit: year, requests_per_unit: 4000000000}}
