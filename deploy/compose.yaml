# export KERNELSERVE_API_KEY=...; docker compose -f deploy/compose.yaml up
# docs/deployment.md lists the other settings.
name: kernelserve

# Not `:?`, which would make `down` and `logs` ask for it too. The service `prepare` insists on it.
x-key: &key
  KERNELSERVE_API_KEY: ${KERNELSERVE_API_KEY:-}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges=true"]

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  # Compose has no optional secrets. The Dockerfile mounts `ca-bundle`, and ignores `bundle`.
  secrets: ["${KERNELSERVE_CA_BUNDLE:+ca-}bundle"]

x-prepared: &prepared
  prepare: {condition: service_completed_successfully}

x-replica: &replica
  <<: *confined
  build: *build
  depends_on: *prepared
  # A replica starts one kernel thread for each of these.
  cpus: ${KERNELSERVE_CPUS:-2}
  restart: unless-stopped
  # Time to finish accepted work and write the last checkpoint.
  stop_grace_period: 2m

x-settings: &settings
  <<: *key
  KERNELSERVE_MODELS: /models
  KERNELSERVE_RELOAD_INTERVAL: "2"
  KERNELSERVE_DRAIN_TIMEOUT: "60"

x-models: &models
  type: bind
  source: ${KERNELSERVE_MODELS:-./models}
  target: /models
  read_only: true
  bind: {create_host_path: false}

services:
  # Checks the settings before the others start, and exits.
  prepare:
    <<: *confined
    image: &haproxy haproxy:3.0-alpine
    user: "0"
    cap_add: [DAC_OVERRIDE, FOWNER]
    network_mode: none
    # Without a key this is not a path, so the engine stops `up` before it replaces any replica.
    working_dir: ${KERNELSERVE_API_KEY:+/}set KERNELSERVE_API_KEY to a secret
    environment:
      GIVEN: ${KERNELSERVE_MODELS:-}
    volumes:
      - *models
      - ./job.py:/shipped/job.py
      - ./models:/shipped-models
      - ./monitoring:/shipped/monitoring
      - ./proxy:/shipped/proxy
    entrypoint:
      - sh
      - -ec
      - |
        # Under umask 077, git makes these unreadable to the containers' users.
        chmod -R o+rX /shipped/*
        chmod o+rx /shipped-models
        case "$$GIVEN" in "" | /*) exit ;; esac
        if [ -z "$$(ls /models)" ]; then
          echo "KERNELSERVE_MODELS=$$GIVEN means deploy/$$GIVEN, which is empty." \
            "Give an absolute path." >&2
          exit 1
        fi

  proxy:
    <<: *confined
    image: *haproxy
    restart: unless-stopped
    stop_grace_period: 2m
    ports: ["${KERNELSERVE_PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["./proxy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on: [stateless, variables]
    healthcheck:
      # Docker may give every container an http_proxy, and BusyBox's wget does not read no_proxy.
      test: [CMD, wget, -Y, "off", -q, -O, /dev/null, "http://127.0.0.1:8404/readyz"]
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
    build: {<<: *build, target: sdk}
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
    depends_on: *prepared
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
      NO_PROXY: prometheus
    volumes:
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    depends_on: [prometheus]

secrets:
  api_key:
    environment: KERNELSERVE_API_KEY
  ca-bundle: &bundle
    file: ${KERNELSERVE_CA_BUNDLE:-./compose.yaml} # any file that exists
  bundle: *bundle

volumes:
  variables:
  prometheus:
