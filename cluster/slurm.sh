#!/usr/bin/env bash
# Runs one job on a Ray cluster made of the allocation: sbatch cluster/slurm.sh JOB [KEY=VALUE...]
# Activate an environment that every node can see, with cluster/requirements.txt and offrl, before sbatch.
#SBATCH --job-name=offrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_ADDRESS="$SLURMD_NODENAME:6379"
node=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE")

# Since Slurm 22.05, srun does not inherit --cpus-per-task, and would give each node one core.
step=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK")

# This script runs on the first node, so the dashboard stays on its loopback address.
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" ray start --head --port=6379 "${node[@]}" &
if ((SLURM_JOB_NUM_NODES > 1)); then
    timeout 300 bash -c 'until ray health-check 2>/dev/null; do sleep 2; done'
    others=$((SLURM_JOB_NUM_NODES - 1))
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        ray start --address="$RAY_ADDRESS" "${node[@]}" &
fi

timeout 600 python - <<'PYTHON'
import os
import time

import ray

while True:
    try:
        ray.init(ignore_reinit_error=True)
        if sum(node["Alive"] for node in ray.nodes()) == int(os.environ["SLURM_JOB_NUM_NODES"]):
            break
    except ConnectionError:
        pass
    time.sleep(2)
PYTHON

# SLURM ends the steps above when this returns. A requeued job resumes from its run folder.
offrl submit "$@" --address http://127.0.0.1:8265
