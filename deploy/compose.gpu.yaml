# Gives each replica a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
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
