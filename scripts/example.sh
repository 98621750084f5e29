#!/usr/bin/env bash
# Sets everything up, then runs a 2.7 GB model in 1 GiB of memory. Options go to `headrace run`.
set -euo pipefail
root=$(dirname "$0")/..

"$root/scripts/setup.sh"
echo "example: running a 2.7 GB model, which is downloaded first if it is missing." >&2
[[ " $* " == *" --ram"* ]] ||
    echo "example: --ram 1GiB is small on purpose, so most experts come from disk and it is slow." \
        "For full speed, run: $0 --ram 4GiB" >&2
exec "$root/.venv/bin/headrace" run ibm-granite/granite-3.1-1b-a400m-instruct \
    "What is the capital of France?" --ram 1GiB "$@"
