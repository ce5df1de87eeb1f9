# The server and a Prometheus that scrapes it, both published on loopback only.
#
#   CKV_MODELS=/path/to/bundles CKV_APP_TOKEN=... docker compose -f deploy/compose.yaml up
#
# CKV_MODELS is a directory that holds a bundle named `current`.
name: collectivekv

services:
  server:
    build: ..
    image: collectivekv
    environment:
      CKV_APP_TOKEN: ${CKV_APP_TOKEN:?choose a token for your apps}
      CKV_ADMIN_TOKEN: ${CKV_ADMIN_TOKEN:-}
      CKV_CACHE_BYTES: ${CKV_CACHE_BYTES:-1GiB}
      CKV_HTTP_PORT: "8080"
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:${CKV_HTTP_PORT:-8080}:8080"]
    volumes:
      - ${CKV_MODELS:?name the directory that holds the bundle}:/models:ro
      - data:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

volumes:
  data:
  metrics:
