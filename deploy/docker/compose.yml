# Untried: `docker compose config` accepts this file, and it has never been run.
#
# On the coordinator's host, head:
#   docker compose up -d coordinator
#   (umask 077; docker compose exec -T coordinator gpulease token create --role agent --node gpu1 > gpu1.token)
# On each GPU host, with its token in /etc/gpulease/agent.token:
#   GPULEASE_COORDINATOR=head:7460 docker compose up -d agent
# Users there need the binary too. Their commands find the agent in /run/gpulease.
name: gpulease

x-daemon: &daemon
  image: gpulease
  build: { context: ../.., dockerfile: deploy/docker/Dockerfile }
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  # A certificate and a node go by the host's name and addresses.
  network_mode: host
  uts: host

services:
  coordinator:
    <<: *daemon
    profiles: [coordinator]
    command: [coordinator]
    security_opt: [no-new-privileges]
    volumes:
      - coordinator:/var/lib/gpulease

  agent:
    <<: *daemon
    profiles: [agent]
    command: [agent, --token-file, /run/secrets/token, --state-dir, /var/lib/gpulease-agent]
    environment: [GPULEASE_COORDINATOR]
    secrets: [token]
    # It must see and signal the host's processes. Docker gives capabilities only to root, and its AppArmor profile
    # keeps them within the container.
    pid: host
    user: root
    cap_add: [KILL, SYS_PTRACE, DAC_READ_SEARCH]
    group_add: [tty]
    security_opt: [no-new-privileges, apparmor=unconfined]
    volumes:
      - agent:/var/lib/gpulease-agent
      - /run/gpulease:/run/gpulease
      # The leases of a server that was started on demand.
      - /var/tmp:/var/tmp:ro
      # Users' names. One that is not here, or is added later, goes by number.
      - /etc/passwd:/etc/passwd:ro
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu, utility] }

secrets:
  token: { file: /etc/gpulease/agent.token }

volumes:
  coordinator:
  agent:
