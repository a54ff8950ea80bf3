# Adds a bucket in MinIO to compose.yaml. docs/deploy.md has the steps.
# MinIO keeps a single copy, on this host, so this is for trying a bucket out.

x-node: &node
  environment:
    RAFTLOG_BUCKET_URL: s3://raftlog
    RAFTLOG_BUCKET_ENDPOINT: http://bucket:9000
    RAFTLOG_BUCKET_LOCAL_AGE: ${BUCKET_LOCAL_AGE:-1d}
    AWS_ACCESS_KEY_ID: raftlog
    AWS_SECRET_ACCESS_KEY: &password ${BUCKET_PASSWORD:?choose one of at least 8 characters}
  depends_on:
    bucket:
      condition: service_started

services:
  bucket:
    image: ${MINIO_IMAGE:-minio/minio:RELEASE.2025-01-20T14-49-07Z}
    entrypoint: [minio]
    command: [server, /data]
    # Docker creates this folder, and MinIO takes a folder in /data for a bucket.
    working_dir: /data/raftlog
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      MINIO_ROOT_USER: raftlog
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["bucket:/data"]

  n1: *node
  n2: *node
  n3: *node

volumes:
  bucket:
