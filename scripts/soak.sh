#!/usr/bin/env bash
# Send 100,000 mixed requests to a small model's server. Takes --requests and --seed. Needs Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
OMP_NUM_THREADS=1 PYTHONPATH=tests exec .venv/bin/python -m support.soak "$@"
