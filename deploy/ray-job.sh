#!/bin/bash
# Submits train.py to the Ray at RAY_ADDRESS. Every node needs replica, as in the Dockerfile.
set -euo pipefail

ray job submit --working-dir "$(dirname "$0")" -- python train.py --ray "${REPLICAS:-4}" "$@"
