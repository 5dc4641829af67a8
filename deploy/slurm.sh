#!/usr/bin/env bash
# Untried. One run on a Ray cluster that lives as long as the allocation:
#   sbatch slurm.sh recipe.toml run.dir=/shared/runs/first
#SBATCH --job-name=tailrace
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# The seconds that a stop may take. Raise them to twice the time of a checkpoint.
#SBATCH --signal=B:TERM@600
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
head=$(hostname --ip-address | cut -d' ' -f1)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$head:6379 RAY_USAGE_STATS_ENABLED=0

ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --no-kill \
        ray start --address="$RAY_ADDRESS" --block &
fi

# It takes the shell's place, so the signal before the time limit makes it write a checkpoint.
# The same sbatch command then resumes. With cluster.gpus it waits for the other nodes to join.
exec tailrace train "$@" cluster.launcher=ray cluster.gpus=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
