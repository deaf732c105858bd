#!/bin/bash
# Makes stand-ins for the public Debian, Rust and HAProxy images, for a machine that reaches no image registry.
# Those that exist are kept. The first needs root and debootstrap; DEBIAN_MIRROR may name a mirror.
set -euo pipefail

debian=graft-test-debian
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

make_debian() {
    if ! command -v debootstrap > /dev/null || [ "$(id -u)" != 0 ]; then
        echo "Making $debian needs root and debootstrap (apt install debootstrap)." >&2
        exit 1
    fi
    debootstrap --variant=minbase --include=ca-certificates trixie "$work/root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    rm "$work"/root/var/cache/apt/archives/*.deb
    # The image trusts what this machine trusts, such as a company's proxy.
    local bundle=/etc/ssl/host-bundle.crt
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$work/root$bundle"
    tar -C "$work/root" -c . | docker import \
        --change "ENV SSL_CERT_FILE=$bundle PIP_CERT=$bundle CARGO_HTTP_CAINFO=$bundle" \
        --change "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" - $debian
}

make_rust() {
    local toolchain host
    toolchain=$(rustc --print sysroot)
    host=$(rustc --print host-tuple)
    mkdir "$work/rust"
    (cd "$toolchain" && tar -cf "$work/rust/toolchain.tar" bin/{cargo,rustc} lib/lib* "lib/rustlib/$host")
    docker build --network host --tag graft-test-rust --file - "$work/rust" << END
FROM $debian
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ADD toolchain.tar /usr/local
END
}

make_haproxy() {
    docker build --network host --tag graft-test-haproxy - << END
FROM $debian
RUN apt-get update && apt-get install --yes --no-install-recommends haproxy
USER haproxy
STOPSIGNAL SIGUSR1
END
}

for name in debian rust haproxy; do
    docker image inspect "graft-test-$name" > /dev/null 2>&1 || "make_$name"
done
