# One image for nodes, gateways and schedulers. From the repository's root:
#   docker build --file deploy/Dockerfile --tag aenv .

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package aenv

# A snapshot needs the minor version of QEMU that saved it, which a Debian release keeps.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates debian-archive-keyring e2fsprogs iptables kmod mmdebstrap qemu-system-x86 tini xz-utils \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /src/target/release/aenv /usr/local/bin/aenv

# `aenv setup` needs a mount namespace, which a build does not get. It runs before a node starts.
EXPOSE 8000 8080 9090
# tini reaps orphans, and signals the node alone: the VMs must outlive SIGTERM to be paused.
ENTRYPOINT ["tini", "--", "aenv"]
CMD ["serve", "--listen", "0.0.0.0:8000"]
