#!/bin/sh
# Cargo runs this in place of rustc for the router alone. Unlike `cargo clippy`, which would check every library
# again, it reuses those that are built.
exec clippy-driver "$@" -D warnings
