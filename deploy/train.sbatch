#!/bin/bash
# sbatch deploy/train.sbatch, from the checkout, with `replica` on the path of every node.
# A lost rank ends the job. When it is requeued or submitted again, it resumes from its checkpoint.
#SBATCH --job-name=replica
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:10:00
#SBATCH --requeue
set -euo pipefail

srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    replica launch --threads "$SLURM_CPUS_PER_TASK" \
    deploy/train.py --checkpoint "${CHECKPOINT:-checkpoint}"
