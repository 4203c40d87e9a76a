# export KERNELSERVE_API_KEY=...; docker compose -f deploy/compose.yaml up
# docs/deployment.md lists the other settings.
name: kernelserve

x-key: &key
  KERNELSERVE_API_KEY: ${KERNELSERVE_API_KEY:?set it to a secret, such as the output of openssl rand -hex 32}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *confined
  build:
    context: ..
    dockerfile: docker/Dockerfile
  # A replica starts one kernel thread for each of these.
  cpus: ${KERNELSERVE_CPUS:-2}
  restart: unless-stopped
  # Time to finish accepted work and write the last checkpoint.
  stop_grace_period: 2m

x-settings: &settings
  <<: *key
  KERNELSERVE_MODELS: /models
  KERNELSERVE_DRAIN_TIMEOUT: "60"

x-models: &models
  type: bind
  source: ${KERNELSERVE_MODELS:-./models}
  target: /models
  read_only: true

services:
  proxy:
    <<: *confined
    image: haproxy:3.0-alpine
    restart: unless-stopped
    stop_grace_period: 2m
    ports: ["${KERNELSERVE_PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["./proxy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on: [stateless, variables]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8404/readyz"]
      interval: 2s
      start_period: 5m

  stateless:
    <<: *replica
    environment:
      <<: *settings
      KERNELSERVE_VARIABLES: "false"
      # Keep serving until the proxy has seen readiness fail.
      KERNELSERVE_DRAIN_DELAY: "3"
    volumes: [*models]
    deploy:
      replicas: ${KERNELSERVE_REPLICAS:-2}

  variables:
    <<: *replica
    # Compose refuses to scale a service whose container has a name.
    container_name: ${COMPOSE_PROJECT_NAME}-variables
    environment:
      <<: *settings
      KERNELSERVE_DATA_DIR: /data
    volumes: [*models, "variables:/data"]

  job:
    <<: *confined
    profiles: [job]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: sdk
    command: [/job.py]
    environment:
      <<: *key
      KERNELSERVE_URL: http://proxy:8000
    volumes: ["./job.py:/job.py:ro"]
    depends_on:
      proxy: {condition: service_healthy}
      stateless: {condition: service_healthy}
      variables: {condition: service_healthy}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [api_key]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    # A read-only view with no accounts, so there is no default password to forget.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/kernelserve.json
    volumes:
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    depends_on: [prometheus]

secrets:
  api_key:
    environment: KERNELSERVE_API_KEY

volumes:
  variables:
  prometheus:
