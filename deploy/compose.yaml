# Three nodes on one host, with TLS and a token. docs/deploy.md has the steps.
# The nodes share one volume with every secret, the authority's key among them, and the health check
# uses admin.token. Across hosts, give each node only its own key. RAFTLOG_HOST is the address at
# which the ports are published.

x-settings: &settings
  RAFTLOG_DATA_DIR: /data/node
  RAFTLOG_LISTEN: 0.0.0.0:7400
  RAFTLOG_PEER_LISTEN: 0.0.0.0:7500
  RAFTLOG_HTTP_LISTEN: 0.0.0.0:7600
  RAFTLOG_KAFKA_LISTEN: 0.0.0.0:7700
  RAFTLOG_ROCKETMQ_LISTEN: 0.0.0.0:7800
  RAFTLOG_CLUSTER: n1=n1:7500,n2=n2:7500,n3=n3:7500
  RAFTLOG_TLS_CA: /secrets/ca.pem
  RAFTLOG_AUTH_TOKENS: /secrets/tokens.toml
  # For client commands inside a container, such as the health check.
  RAFTLOG_ENDPOINTS: 127.0.0.1:7400
  RAFTLOG_CA: /secrets/ca.pem
  RAFTLOG_TOKEN_FILE: /secrets/admin.token

x-node: &node
  image: ${RAFTLOG_IMAGE:-raftlog}
  command: [serve]
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    certs:
      condition: service_completed_successfully
  healthcheck:
    # It succeeds only while this node could serve a linearizable read.
    test: [CMD, /raftlog, member, list, --timeout, 3s]
    interval: 5s
    timeout: 5s
    start_period: 30s

services:
  # Each start renews the nodes' certificates, and keeps the authority and the token.
  certs:
    image: ${RAFTLOG_IMAGE:-raftlog}
    command:
      - certs
      - --out=/secrets
      - n1=n1,${RAFTLOG_HOST:-127.0.0.1}
      - n2=n2,${RAFTLOG_HOST:-127.0.0.1}
      - n3=n3,${RAFTLOG_HOST:-127.0.0.1}
    network_mode: none
    volumes: ["secrets:/secrets"]

  n1:
    <<: *node
    environment:
      <<: *settings
      RAFTLOG_NAME: n1
      RAFTLOG_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7400
      RAFTLOG_KAFKA_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7700
      RAFTLOG_TLS_CERT: /secrets/n1.pem
      RAFTLOG_TLS_KEY: /secrets/n1.key
    ports:
      - "${RAFTLOG_HOST:-127.0.0.1}:7400:7400"
      - "${RAFTLOG_HOST:-127.0.0.1}:7600:7600"
      - "${RAFTLOG_HOST:-127.0.0.1}:7700:7700"
      - "${RAFTLOG_HOST:-127.0.0.1}:7800:7800"
    volumes: ["n1:/data", "secrets:/secrets:ro"]

  n2:
    <<: *node
    environment:
      <<: *settings
      RAFTLOG_NAME: n2
      RAFTLOG_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7401
      RAFTLOG_KAFKA_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7701
      RAFTLOG_TLS_CERT: /secrets/n2.pem
      RAFTLOG_TLS_KEY: /secrets/n2.key
    ports:
      - "${RAFTLOG_HOST:-127.0.0.1}:7401:7400"
      - "${RAFTLOG_HOST:-127.0.0.1}:7601:7600"
      - "${RAFTLOG_HOST:-127.0.0.1}:7701:7700"
      - "${RAFTLOG_HOST:-127.0.0.1}:7801:7800"
    volumes: ["n2:/data", "secrets:/secrets:ro"]

  n3:
    <<: *node
    environment:
      <<: *settings
      RAFTLOG_NAME: n3
      RAFTLOG_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7402
      RAFTLOG_KAFKA_ADVERTISE: ${RAFTLOG_HOST:-127.0.0.1}:7702
      RAFTLOG_TLS_CERT: /secrets/n3.pem
      RAFTLOG_TLS_KEY: /secrets/n3.key
    ports:
      - "${RAFTLOG_HOST:-127.0.0.1}:7402:7400"
      - "${RAFTLOG_HOST:-127.0.0.1}:7602:7600"
      - "${RAFTLOG_HOST:-127.0.0.1}:7702:7700"
      - "${RAFTLOG_HOST:-127.0.0.1}:7802:7800"
    volumes: ["n3:/data", "secrets:/secrets:ro"]

volumes:
  n1:
  n2:
  n3:
  secrets:
