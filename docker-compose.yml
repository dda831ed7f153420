# The whole system on one machine: docker compose up --build --scale worker=3
# Grafana is at http://127.0.0.1:3000, Prometheus at http://127.0.0.1:9090 and Kafka at 127.0.0.1:9092.
# Requests go to http://127.0.0.1:8080.
name: f3

x-f3: &f3
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment:
    F3_BOOTSTRAP_SERVERS: kafka:19092
  init: true
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  depends_on:
    kafka: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:${KAFKA_VERSION:-4.2.2} # A volume that a later version has written needs that version.
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 30s
      timeout: 20s
      start_period: 60s

  worker:
    <<: *f3
    command: [f3, worker, --state-dir, /var/lib/f3, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    volumes: ["state:/var/lib/f3"] # Replicas share it: each takes a slot of its own inside.
    stop_grace_period: 60s
    healthcheck: &ready
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/ready', timeout=3)"]
      interval: 10s
      start_period: 120s

  server:
    <<: *f3
    command: [f3, serve, --state-dir, /var/lib/f3, --host, 0.0.0.0, --open, --port, "8080"]
    ports: ["127.0.0.1:8080:8080"] # It has no token, so only this machine may reach it.
    volumes: ["state:/var/lib/f3"]
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/ready', timeout=3)"]
      interval: 10s
      start_period: 120s

  release:
    <<: *f3
    command: [f3, release, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    healthcheck: *ready

  publish:
    <<: *f3
    command: [f3, publish, examples/quickstart.py]
    restart: "no"

  generator:
    <<: *f3
    command: [f3, generate, --topic, ad-events, --rate, "200"]

  ranker:
    <<: *f3
    command: [python, examples/faust_ranker.py, worker, --without-web]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    environment: # Anyone on this machine may look, and there is no account to break into.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/f3.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  kafka:
  state:
  prometheus:
