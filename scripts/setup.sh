#!/usr/bin/env bash
# Builds Headrace into .venv, with any extras given: scripts/setup.sh [cuda|cuda12] [ray] [test]
# Where there is an NVIDIA GPU, the extra for its driver is added. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "setup: $*" >&2; }

fail() {
    say "$@"
    exit 1
}

# Only root gets system packages installed; anyone else is told which are missing.
system_packages() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null &&
        say "installing the system packages $*." &&
        apt-get update -q >&2 &&
        DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "$@" >&2
}

can_build_with() {
    "$1" - 2>/dev/null <<'PYTHON'
import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 11) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
PYTHON
}

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if can_build_with "$candidate"; then
            python=$candidate
            return
        fi
    done
    return 1
}

command -v "${CXX:-c++}" >/dev/null || system_packages g++ ||
    fail "there is no C++ compiler. Install GCC 12 or later (Debian and Ubuntu: g++)."

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    find_python || { system_packages python3-dev python3-venv && find_python; } ||
        fail "there is no Python 3.11 or later with its headers and venv" \
            "(Debian and Ubuntu: python3-dev python3-venv). Install one, or name one in PYTHON."
    say "making .venv with $python."
    "$python" -m venv --clear .venv
fi
PATH=$PWD/.venv/bin:$PATH

extras=("$@")
if [[ " $* " != *" cuda"* ]] &&
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
    # The tests' packages are for CUDA 13, and cannot be installed beside those for 12.
    if [[ ${driver%%.*} -lt 580 && " $* " != *" test "* ]]; then
        extras+=(cuda12)
    else
        extras+=(cuda)
    fi
fi
if [[ " $* " == *" test "* ]]; then
    command -v chromium >/dev/null || system_packages chromium ||
        say "without Chromium, the web page's tests will be skipped."
fi

pip_install() { python -m pip install --disable-pip-version-check --no-compile "$@" >&2; }
say "step 1 of 2: installing the build tools."
# With the build tools in .venv, a later run compiles only what has changed.
pip_install cmake ninja --requirement <(python -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")')
say "step 2 of 2: installing Headrace. The first build of its kernels takes a few minutes."
pip_install --no-build-isolation --editable ".$(IFS=,; echo "${extras[*]:+[${extras[*]}]}")"
