# Build from the repository's root, in one of two ways.
#
#   docker build -f deploy/Dockerfile -t raftlog .
#   docker build -f deploy/Dockerfile -t raftlog --target prebuilt .
#
# The first needs BuildKit. The second pulls no image. It takes a static binary at deploy/raftlog: see docs/deploy.md.

FROM scratch AS prebuilt
# Two empty folders, whose owner a new volume takes on.
COPY --chown=65532:65532 deploy/image/ /
COPY deploy/raftlog /raftlog
USER 65532:65532
EXPOSE 7400 7500 7600 7700 7800
ENTRYPOINT ["/raftlog"]

FROM rust:1.95-bookworm AS builder
WORKDIR /source
COPY . .
RUN cargo rustc --release --locked -p raftlog-node --bin raftlog -- -C target-feature=+crt-static -C strip=symbols

FROM scratch
COPY --chown=65532:65532 deploy/image/ /
COPY --from=builder /source/target/release/raftlog /raftlog
USER 65532:65532
EXPOSE 7400 7500 7600 7700 7800
ENTRYPOINT ["/raftlog"]
