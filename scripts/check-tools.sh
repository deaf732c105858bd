#!/bin/sh
# Names each missing build tool and how to get it. If none is missing, prints the Python to use.
status=0

missing() { # what, how on a Mac, how elsewhere
    if [ "$(uname)" = Darwin ]; then how=$2; else how=$3; fi
    echo "Graft needs $1. To get it: $how" >&2
    status=1
}

python=
for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
        python=$candidate
        break
    fi
done

if [ -z "$python" ]; then
    missing "Python 3.11 or newer, with venv" "brew install python" \
        "sudo apt install python3 python3-venv python3-dev, or your system's equivalent"
elif ! "$python" -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' 2> /dev/null; then
    missing "the C headers of $python" "brew install python" \
        "sudo apt install python3-dev, or your system's equivalent"
fi

rustup="follow https://rustup.rs"
cargo --version > /dev/null 2>&1 || missing "Rust" "$rustup" "$rustup"

echo '#include <span>' | ${CXX:-c++} -std=c++20 -x c++ -fsyntax-only - 2> /dev/null ||
    missing "a C++20 compiler" "xcode-select --install" "sudo apt install g++, or your system's equivalent"

[ $status = 0 ] && echo "$python"
exit $status
