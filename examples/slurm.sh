#!/bin/bash
# Starts Ray on every node of a Slurm job, and trains on that cluster.
# THIS SCRIPT HAS NEVER RUN ON SLURM. Only its syntax is tested, so expect to adapt it to your site.
#
#   source /shared/grpo/.venv/bin/activate
#   export HF_HOME=/shared/huggingface
#   sbatch examples/slurm.sh math-cluster output_dir=/shared/runs/first
#
# The environment, HF_HOME and output_dir must be at the same path on every node. To go on after the time limit,
# submit the same command again. gloo and NCCL do not authenticate their peers, so the nodes' network must be private.
# docs/scaling.md describes clusters.

#SBATCH --job-name=grpo
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Ten minutes before the time limit, signal the trainer alone, so that it can save while Ray is still running.
#SBATCH --signal=B:TERM@600

set -euo pipefail
: "${HF_HOME:?Set HF_HOME to storage that all nodes share.}"

# Only processes that know this token can use the cluster. srun passes the environment on to the other nodes.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# By default Ray runs its actors at niceness 15, where any other busy process starves them.
export RAY_worker_niceness=0
export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
# Even with usage statistics off, Ray's head reports that they are off. This address keeps that report on the node.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 VLLM_NO_USAGE_STATS=1

# The head also asks the cloud metadata addresses where it is running, unless it finds this file in its home folder.
ray_home=$(mktemp -d)
echo '{}' > "$ray_home/ray_bootstrap_config.yaml"

# Slurm runs this script on one of the job's nodes, which becomes the head.
head_ip=$(hostname --ip-address | cut -d ' ' -f 1)
port=6379
address=$head_ip:$port
HOME=$ray_home ray start --head --node-ip-address="$head_ip" --port="$port" \
    --include-dashboard=false --disable-usage-stats

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
        ray start --address="$address" --disable-usage-stats --block &
fi

# The trainer uses the nodes that have joined when it starts, so wait for all of them.
timeout 600 python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys
import time

import ray

ray.init(address=sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON

# With exec, Slurm's signal goes to the trainer. When that exits, the job ends and Slurm stops Ray.
exec grpo train "$@" cluster.address="$address" --resume
