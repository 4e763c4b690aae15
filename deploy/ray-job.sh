#!/bin/bash
# Submits train.py to the Ray at RAY_ADDRESS. Every node needs replica, as in the Dockerfile.
# Arguments go to train.py. Give --checkpoint an absolute path, as a job runs in a temporary folder.
set -euo pipefail

ray job submit --working-dir "$(dirname "$0")" -- python train.py --ray "${REPLICAS:-4}" "$@"
