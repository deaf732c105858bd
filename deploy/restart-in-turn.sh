#!/bin/bash
# Replaces one replica after the other with the current image and settings, and loses no request.
# Run it where, and with the variables with which, you run `docker compose up`.
set -euo pipefail

read -ra compose <<< "${COMPOSE:-docker compose}"
mapfile -t replicas < <("${compose[@]}" config --services | grep '^replica-' | sort)

# A shell that lacks a variable must not take a replica's key or its GPU away.
refuse_to_lose() {
    local replica=$1 what=$2 in_container=$3 in_config=$4 way_out=$5 container
    container=$("${compose[@]}" ps --all --quiet "$replica")
    if [[ $container && $(docker inspect "$container") =~ $in_container ]] &&
        ! [[ $("${compose[@]}" config "$replica") =~ $in_config ]]; then
        echo "$replica has $what, and its replacement would have none. $way_out, or use: ${compose[*]} up" >&2
        exit 1
    fi
}

for replica in "${replicas[@]}"; do
    for key in API_KEY ADMIN_KEY; do
        refuse_to_lose "$replica" "an $key" "\"$key=[^\"]" " $key: " "Set $key"
    done
    refuse_to_lose "$replica" "a GPU" '"DeviceIDs": \[' ' device_ids:' "Set COMPOSE_FILE"
done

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
