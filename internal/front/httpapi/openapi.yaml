openapi: 3.0.3
info:
  title: Weir decisions
  version: "1"
  description: >-
    Asks whether a request may pass. Bodies are read as JSON whatever their
    Content-Type, up to 1 MiB. A null counts as absent.
security: [{}, {token: []}]
paths:
  /v1/check:
    post:
      operationId: check
      summary: Decide one request
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Check"}
      responses:
        "200": {$ref: "#/components/responses/Admitted"}
        "429": {$ref: "#/components/responses/Denied"}
        "503": {$ref: "#/components/responses/Denied"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401":
          description: The token is missing or wrong (a problem), or a lookup does not know the caller (a decision)
          headers:
            WWW-Authenticate: {schema: {type: string}}
            Weir-Policy-Version: {schema: {type: integer, format: int64}}
            Weir-Decision-Id: {schema: {type: string}}
          content:
            application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}
            application/json: {schema: {$ref: "#/components/schemas/Decision"}}
        "403": {$ref: "#/components/responses/WebPage"}
        "413": {$ref: "#/components/responses/TooLarge"}
  /v1/check/batch:
    post:
      operationId: checkBatch
      summary: Decide several requests, each on its own, in order
      description: If one check is invalid, none is charged. No check may have wait_ms.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [checks]
              properties:
                checks: {type: array, maxItems: 1000, items: {$ref: "#/components/schemas/Check"}}
      responses:
        "200":
          description: A decision for each check
          headers:
            Weir-Policy-Version: {$ref: "#/components/headers/PolicyVersion"}
          content:
            application/json:
              schema:
                type: object
                required: [results]
                properties:
                  results: {type: array, items: {$ref: "#/components/schemas/Decision"}}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/BadToken"}
        "403": {$ref: "#/components/responses/WebPage"}
        "413": {$ref: "#/components/responses/TooLarge"}
  /v1/finish:
    post:
      operationId: finish
      summary: Free a ticket's permits and correct its charges, once
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [ticket]
              properties:
                ticket: {type: string}
                used: {$ref: "#/components/schemas/Cost"}
                status: {type: integer, maximum: 599, description: "The response's status, for count_if"}
                permits_only: {type: boolean, description: "Free the permits, and leave any estimate or count_if for a later finish"}
                latency_ms: {type: number, minimum: 0}
                outcome: {type: string, maxLength: 128}
      responses:
        "200":
          description: The ticket is finished
          content:
            application/json:
              schema:
                type: object
                required: [repeated]
                properties:
                  repeated: {type: boolean, description: "An earlier call finished it, so this one changed nothing"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/BadToken"}
        "403": {$ref: "#/components/responses/WebPage"}
        "410": {$ref: "#/components/responses/Gone"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "503": {$ref: "#/components/responses/StoreDown"}
  /v1/renew:
    post:
      operationId: renew
      summary: Give a ticket and its permits their whole time again
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [ticket]
              properties:
                ticket: {type: string}
      responses:
        "200":
          description: The ticket is renewed
          content:
            application/json:
              schema:
                type: object
                required: [hold_ms]
                properties:
                  hold_ms: {type: integer, format: int64, description: How soon to finish or renew it next}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/BadToken"}
        "403": {$ref: "#/components/responses/WebPage"}
        "410": {$ref: "#/components/responses/Gone"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "503": {$ref: "#/components/responses/StoreDown"}
  /v1/attributes:
    get:
      operationId: attributeRules
      summary: How the policy turns an HTTP request into attributes
      responses:
        "200":
          description: The rules. They hold no secret
          content:
            application/json:
              schema:
                type: object
                required: [trusted_proxies, attributes]
                properties:
                  trusted_proxies: {type: array, items: {type: string}}
                  attributes:
                    type: array
                    items:
                      type: object
                      properties:
                        name: {type: string}
                        place: {type: string, enum: [header, query, cookie, form, json, jwt]}
                        field: {type: string}
                        from_proxy: {type: boolean}
                  jwt: {type: object, additionalProperties: {type: string}}
        "401": {$ref: "#/components/responses/BadToken"}
        "403": {$ref: "#/components/responses/WebPage"}
  /v1/auth:
    get:
      operationId: forwardAuth
      summary: Decide the request that a proxy describes, and wait out any delay. Any method serves
      description: Send the end user's headers, with X-Forwarded-Method, -Uri, -Host and -For.
      responses:
        "200": {$ref: "#/components/responses/Passed"}
        default: {$ref: "#/components/responses/Refused"}
  /v1/auth/nginx:
    get:
      operationId: forwardAuthNginx
      summary: As /v1/auth, but every refusal is a 403, with its real status in Weir-Status
      responses:
        "200": {$ref: "#/components/responses/Passed"}
        default: {$ref: "#/components/responses/Refused"}
  /json:
    post:
      operationId: envoyJSON
      summary: Envoy's rate limit protocol, as protobuf JSON
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, description: envoy.service.ratelimit.v3.RateLimitRequest}}}
      responses:
        "200": {$ref: "#/components/responses/Envoy"}
        "429": {$ref: "#/components/responses/Envoy"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/BadToken"}
        "403": {$ref: "#/components/responses/WebPage"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "503": {$ref: "#/components/responses/StoreDown"}
  /healthcheck:
    get:
      operationId: envoyHealth
      summary: As /readyz, in the form of envoyproxy/ratelimit
      security: []
      responses:
        "200": {description: OK, content: {text/plain: {schema: {type: string}}}}
        "500": {description: The node is shutting down, content: {text/plain: {schema: {type: string}}}}
  /healthz:
    get:
      operationId: health
      summary: Whether the node runs
      security: []
      responses:
        "200": {$ref: "#/components/responses/Healthy"}
  /readyz:
    get:
      operationId: readiness
      summary: Whether to send the node traffic. It is ready even while the store is down
      security: []
      responses:
        "200": {$ref: "#/components/responses/Healthy"}
        "503":
          description: The node is shutting down
          content:
            application/problem+json:
              schema: {$ref: "#/components/schemas/Problem"}
  /openapi.yaml:
    get:
      operationId: describe
      summary: This document
      security: []
      responses:
        "200":
          description: This document
          content:
            application/yaml:
              schema: {type: object}
components:
  securitySchemes:
    token: {type: apiKey, in: header, name: Weir-Token}
  headers:
    PolicyVersion: {required: true, schema: {type: integer, format: int64}}
    RateLimit:
      description: What is left (r) of each enforced limit, and the seconds until there is more (t)
      schema: {type: string}
    RateLimitPolicy:
      description: Each enforced limit's quota (q) and window in seconds (w)
      schema: {type: string}
  responses:
    Admitted:
      description: The request may pass, after delay_ms
      headers:
        RateLimit: {$ref: "#/components/headers/RateLimit"}
        RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
        Weir-Policy-Version: {$ref: "#/components/headers/PolicyVersion"}
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Decision"}
    Denied:
      description: The request may not pass, because of a limit (429) or of the store (503)
      headers:
        RateLimit: {$ref: "#/components/headers/RateLimit"}
        RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
        Weir-Policy-Version: {$ref: "#/components/headers/PolicyVersion"}
        Weir-Decision-Id: {required: true, schema: {type: string}}
        Retry-After: {description: "Seconds, rounded up. Absent where waiting cannot help", schema: {type: integer}}
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Decision"}
    Passed:
      description: The proxy may pass the request on
      headers:
        RateLimit: {$ref: "#/components/headers/RateLimit"}
        RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
        Weir-Policy-Version: {$ref: "#/components/headers/PolicyVersion"}
    Refused:
      description: The answer for the end user, which is 429, 503, 401 or 400
      headers:
        RateLimit: {$ref: "#/components/headers/RateLimit"}
        RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
        Weir-Policy-Version: {schema: {type: integer, format: int64}}
        Weir-Decision-Id: {schema: {type: string}}
        Retry-After: {schema: {type: integer}}
        Cache-Control: {schema: {type: string}}
        WWW-Authenticate: {schema: {type: string}}
        Weir-Status: {description: "For nginx, the real status", schema: {type: integer}}
        Weir-Problem: {description: "For nginx, the body", schema: {type: string}}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    Envoy:
      description: The overall code is OK (200) or OVER_LIMIT (429)
      content: {application/json: {schema: {type: object, description: envoy.service.ratelimit.v3.RateLimitResponse}}}
    Healthy:
      description: It is
      content:
        application/json:
          schema: {type: object, required: [status], properties: {status: {type: string}}}
    Invalid:
      description: The body is invalid. Nothing was charged
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    BadToken:
      description: The token is missing or wrong
      headers: {WWW-Authenticate: {schema: {type: string}}}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    WebPage:
      description: A web page called a listener that has no token
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    Gone:
      description: The ticket is no longer open. Its charges stand as they are
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    TooLarge:
      description: The body is larger than 1 MiB
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    StoreDown:
      description: The store did not answer. A finish or a renewal is safe to send again
      headers: {Retry-After: {schema: {type: integer}}}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
  schemas:
    Check:
      type: object
      additionalProperties: false
      properties:
        attributes:
          type: object
          maxProperties: 64
          description: A name or a value has at most 4 KiB. Numbers and booleans count as their text
          additionalProperties:
            oneOf: [{type: string}, {type: number}, {type: boolean}]
        cost: {$ref: "#/components/schemas/Cost"}
        peek: {type: boolean, description: Answer without charging}
        wait_ms: {type: number, minimum: 0, maximum: 600000, description: "Hold the call until its turn, if that comes in time"}
        ticket: {type: boolean, description: Issue a ticket in any case}
        loose_path: {type: boolean, description: "An end user spelled the path, so it also meets the limits of its other readings"}
        final: {type: boolean, description: "The cost is no estimate, so its units need no ticket"}
    Cost:
      description: A number of requests, or amounts by unit
      oneOf:
        - {type: number, minimum: 0}
        - {type: object, maxProperties: 64, additionalProperties: {type: number, minimum: 0}}
    Decision:
      type: object
      required: [allowed, reason, retry_after_ms, reset_after_ms, delay_ms, degraded, policy_version, id, limits]
      properties:
        allowed: {type: boolean}
        reason:
          type: string
          enum: [ok, exempt, limit_exceeded, cost_too_large, missing_attribute, unknown_caller, store_unavailable, overloaded]
        limit: {type: string, description: The enforced limit that decided. Absent where none did}
        remaining: {type: number, description: What is left of that limit}
        retry_after_ms: {type: integer, format: int64, description: "When a denied request would pass, or 0 if never"}
        reset_after_ms: {type: integer, format: int64, description: When that limit is whole again}
        delay_ms: {type: integer, format: int64, description: How long an admitted caller must wait for its turn}
        degraded: {type: boolean, description: "A failure mode, overload or the recovery ramp decided, and not the store's counters alone"}
        policy_version: {type: integer, format: int64}
        id: {type: string}
        ticket: {type: string}
        hold_ms: {type: integer, format: int64, description: How soon to finish or renew the ticket}
        holds_permits: {type: boolean}
        limits:
          type: array
          items:
            type: object
            required: [name, allowed, remaining, shadow]
            properties:
              name: {type: string}
              allowed: {type: boolean}
              remaining: {type: number}
              shadow: {type: boolean}
    Problem:
      type: object
      required: [type, title, status, detail]
      properties:
        type: {type: string}
        title: {type: string}
        status: {type: integer}
        detail: {type: string, description: The cause}
        violated-policies: {type: array, items: {type: string}, description: The limits behind a denial}
