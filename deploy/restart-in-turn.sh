#!/bin/bash
# Replaces one replica after the other with the current image and settings, and loses no request.
# Run it where, and with the variables with which, you run `docker compose up`.
set -euo pipefail

read -ra compose <<< "${COMPOSE:-docker compose}"
mapfile -t replicas < <("${compose[@]}" config --services | grep '^replica-' | sort)
proxy=$("${compose[@]}" port proxy 8080 | head -n 1)

wait_for_all() {
    local deadline=$((SECONDS + ${WAIT_SECONDS:-1800}))
    until [ "$(curl --silent --noproxy '*' --max-time 5 "http://$proxy/ready-replicas")" = ${#replicas[@]} ]; do
        if ((SECONDS >= deadline)); then
            echo "Not every replica is ready, so no other is stopped. See: ${compose[*]} logs" >&2
            exit 1
        fi
        sleep 1
    done
}

wait_for_all
for replica in "${replicas[@]}"; do
    # The proxy may still count the old container at first, so the new one's own health check comes before.
    "${compose[@]}" up --detach --no-deps --force-recreate --wait --wait-timeout "${WAIT_SECONDS:-1800}" "$replica"
    wait_for_all
done
