# Two nodes and a gateway on one host. See docs/deploy.md.
name: aenv

x-image: &image
  image: aenv
  pull_policy: never

x-keys: &keys
  AENV_API_KEY: ${AENV_API_KEY:?set it in deploy/compose/.env, as docs/deploy.md shows}
  AENV_CLUSTER_KEY: ${AENV_CLUSTER_KEY:?set it in deploy/compose/.env, as docs/deploy.md shows}

x-node: &node
  <<: *image
  privileged: true
  restart: unless-stopped
  # SIGTERM pauses every sandbox. Those that still run after this long are lost.
  stop_grace_period: 10m
  environment:
    <<: *keys
    AENV_CONFIG_PATH: /etc/aenv/node.toml
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  # Fetches the guest kernel and builds `base`, once for both nodes.
  setup:
    <<: *image
    command: [setup]
    privileged: true
    environment:
      AENV_CONFIG_PATH: /etc/aenv/node.toml
    volumes:
      - ./node.toml:/etc/aenv/node.toml:ro
      - deps:/var/lib/aenv-deps

  node1:
    <<: *node
    volumes:
      - ./node.toml:/etc/aenv/node.toml:ro
      - /dev:/dev
      - deps:/var/lib/aenv-deps
      - repository:/var/lib/aenv-repository
      - home1:/var/lib/aenv

  node2:
    <<: *node
    volumes:
      - ./node.toml:/etc/aenv/node.toml:ro
      - /dev:/dev
      - deps:/var/lib/aenv-deps
      - repository:/var/lib/aenv-repository
      - home2:/var/lib/aenv

  gateway:
    <<: *image
    command: [gateway]
    user: "65532:65532"
    read_only: true
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      <<: *keys
      AENV_CONFIG_PATH: /etc/aenv/gateway.toml
    volumes:
      - ./gateway.toml:/etc/aenv/gateway.toml:ro
    ports:
      - 127.0.0.1:8080:8080

volumes:
  deps:
  repository:
  home1:
  home2:
