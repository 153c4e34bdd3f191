# aenv build templates/code-interpreter --name code-interpreter-v1
FROM debian:bookworm-slim

# An image that has the packages already, given with --image, needs no network.
RUN python3 -c 'import ipykernel, matplotlib' 2>/dev/null || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            ca-certificates python3-ipykernel python3-matplotlib python3-pandas python3-pip \
        && rm -rf /var/lib/apt/lists/*; }

COPY kernel.py server.py /opt/code-interpreter/
ENV LANG=C.UTF-8 PIP_BREAK_SYSTEM_PACKAGES=1
USER user
WORKDIR /home/user

CMD ["python3", "/opt/code-interpreter/server.py"]
# The server listens only once its first kernel runs.
HEALTHCHECK CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/49999"]
