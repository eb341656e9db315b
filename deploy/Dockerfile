# From the root of a clone: docker build -f deploy/Dockerfile -t weir .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X github.com/weirhq/weir/internal/base/buildinfo.stamped=$VERSION" -o /out/weir ./cmd/weir \
 && mkdir -p /out/writable/var/lib/weir /out/writable/tmp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65532:65532 /out/writable/ /
COPY --from=build /out/weir /usr/local/bin/weir
USER 65532:65532
# These are not loopback, so the node also needs WEIR_API_TOKEN, client certificates or WEIR_ALLOW_ANONYMOUS=true.
ENV WEIR_LISTEN=:8080 WEIR_GRPC_LISTEN=:8081 WEIR_ADMIN_LISTEN=:8082 WEIR_GATEWAY_LISTEN=:8000 WEIR_DATA_DIR=/var/lib/weir
EXPOSE 8080 8081 8082 8000
VOLUME /var/lib/weir
ENTRYPOINT ["/usr/local/bin/weir"]
CMD ["serve"]
