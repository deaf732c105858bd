# Gives each replica a GPU: export COMPOSE_FILE=compose.yaml:compose.gpu.yaml
# With -f instead, restart-in-turn.sh would not know of this file.
services:
  replica-1:
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  replica-2:
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
