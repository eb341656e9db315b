# Weir is on port 8080, and your backend on 9000.
http:
  middlewares:
    weir:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/auth
        # Traefik then writes X-Forwarded-For, -Uri and the rest itself.
        trustForwardHeader: false
  routers:
    backend: {rule: PathPrefix(`/`), middlewares: [weir], service: backend}
  services:
    backend:
      loadBalancer:
        servers: [{url: "http://127.0.0.1:9000"}]
