#!/bin/bash
# sbatch deploy/train.sbatch, from the checkout, with `replica` on the path of every node.
# At the time limit, or when it is preempted or cancelled, the job writes a checkpoint.
# A lost rank ends the job. When it is requeued or submitted again, it resumes from its checkpoint.
#SBATCH --job-name=replica
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:10:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Unbound, the tasks share the job's cores, and replica pins its own threads.
srun --mpi=pmix --cpu-bind=none --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    replica launch --threads "$SLURM_CPUS_PER_TASK" \
    deploy/train.py --checkpoint "${CHECKPOINT:-checkpoint}"
