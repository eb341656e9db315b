upstreams:
  openai:
    url: https://api.openai.com
    headers: {Authorization: "Bearer ${OPENAI_API_KEY}"}

routes:
  - name: models
    upstream: openai
    require: [tenant]
    llm:
      prices: # copy yours from your provider; these are made up
        unit: usd
        per: 1M
        models:
          gpt-4o-mini*: {input: 0.2, cached_input: 0.1, output: 1}
          gpt-4o*: {input: 3, cached_input: 1.5, output: 10}
      fallback: [{for: gpt-4o, model: gpt-4o-mini}]
      unmetered: [/v1/models]
