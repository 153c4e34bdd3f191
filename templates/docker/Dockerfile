# aenv build templates/docker --name docker --memory 2048
FROM debian:trixie-slim

# An image that has the packages already, given with --image, needs no network.
RUN command -v dockerd && docker compose version || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            ca-certificates docker.io docker-cli docker-compose docker-buildx kmod sudo \
        && rm -rf /var/lib/apt/lists/*; }

RUN useradd --create-home --shell /bin/bash --groups docker user \
    && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
USER user
WORKDIR /home/user

CMD ["sudo", "sh", "-c", "exec dockerd >>/var/log/dockerd.log 2>&1"]
HEALTHCHECK CMD docker version
