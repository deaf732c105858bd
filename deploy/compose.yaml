# Two replicas behind HAProxy. docs/guides/replicas.md lists the variables.
name: graft

x-replica: &replica
  image: ${GRAFT_IMAGE:-graft}
  env_file:
    - from-shell.env
    - ${REPLICA_ENV:-replica.env}
  environment:
    MODEL_ID: ${MODEL_ID:?set it to the base model}
  user: ${GRAFT_USER:-0:0}
  volumes:
    - ${GRAFT_DATA:-./data}:/data
  read_only: true
  tmpfs: /tmp
  shm_size: 1g
  # Open requests get 90 s.
  stop_grace_period: 100s
  restart: unless-stopped

services:
  replica-1: *replica
  replica-2: *replica

  proxy:
    image: ${HAPROXY_IMAGE:-haproxy:3.0}
    command: [haproxy, -W, -db, -f, /etc/graft/haproxy.cfg]
    environment:
      MODEL_ID: ${MODEL_ID}
      SPILL_AFTER:
    ports:
      - ${GRAFT_LISTEN:-127.0.0.1:8080}:8080
    volumes:
      - ${HAPROXY_CONFIG:-./haproxy.cfg}:/etc/graft/haproxy.cfg:ro
    read_only: true
    # On this signal HAProxy lets open requests finish.
    stop_signal: SIGUSR1
    stop_grace_period: 100s
    restart: unless-stopped
