# docs/deploy.md has the recipe. No password is built in: `make .env` writes random ones.
name: prefixq

x-environment: &environment
  PREFIXQ_DATABASE_URL: postgresql://prefixq:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/prefixq
  PREFIXQ_BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  PREFIXQ_DATA_DIR: /data
  PREFIXQ_METRICS_HOST: 0.0.0.0
  PREFIXQ_METRICS_PORT: "9100"

x-service: &service
  image: prefixq:cpu # Built under `migrate`.
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: *environment
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }
  healthcheck: &metrics-answer
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9100/metrics')"]
    interval: 15s
    start_period: 1m

x-worker: &worker
  <<: *service
  command: [worker, --model, "${MODEL:-default=HuggingFaceTB/SmolLM2-360M-Instruct}"]
  stop_grace_period: 2m # It finishes its step, hands its jobs back and writes its checkpoints.
  environment: &worker-environment
    <<: *environment
    HF_TOKEN:
    PREFIXQ_CACHE_MEMORY:
    PREFIXQ_THREADS:
  volumes:
    - checkpoints:/data/checkpoints
    - downloads:/data/cache
    - ./models:/models:ro
  healthcheck:
    <<: *metrics-answer
    start_period: 30m

services:
  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefixq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, which the temporary server that sets up an empty volume does not listen on.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, prefixq]
      interval: 5s

  redis: # It holds only wake-ups, so it needs no volume.
    image: redis:7
    user: redis
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  migrate:
    image: prefixq:cpu
    build: .
    command: [migrate]
    environment: *environment
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *service
    command: [api, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    volumes: [files:/data/files]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 15s
      start_period: 1m

  dispatcher:
    <<: *service
    command: [dispatcher]
    environment:
      <<: *environment
      PREFIXQ_WEBHOOK_URL:
      PREFIXQ_WEBHOOK_SECRET:
    volumes: [files:/data/files]

  worker:
    <<: *worker
    profiles: ["", cpu] # Compose takes the empty name for the profile that holds when none is chosen.

  worker-gpu: # It needs an NVIDIA driver of version 580 or later, for CUDA 13.
    <<: *worker
    profiles: [gpu]
    image: prefixq:cuda
    build:
      context: .
      args: { TORCH_INDEX: "https://pypi.org/simple" }
    environment:
      <<: *worker-environment
      PREFIXQ_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    image: prom/prometheus:v3.5.0
    user: nobody
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 15s

  grafana:
    image: grafana/grafana:11.6.0
    user: "472"
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 15s

volumes:
  postgres:
  files:
  checkpoints:
  downloads:
  prometheus:
  grafana:
