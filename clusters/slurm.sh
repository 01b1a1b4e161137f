#!/usr/bin/env bash
# Runs one sweep on a Slurm allocation. From a shell where ray_fair's environment is active:
#   sbatch clusters/slurm.sh fairtag_grid --set device=cuda
# Submit it again to resume. See docs/clusters.md.
#SBATCH --job-name=ray-fair
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=12:00:00
# Ray stops all of your Ray processes on these nodes at the end, so no other job may share them.
#SBATCH --exclusive
set -euo pipefail

# The store and MLflow are outside the allocation, so they persist after it ends.
: "${RAY_FAIR_STORE:?Set it to a bucket, or to a directory that is mounted on every node.}"
: "${MLFLOW_TRACKING_URI:?Set it to a tracking server: SQLite is not safe on a network disk.}"
export RAY_USAGE_STATS_ENABLED=0
# Slurm's per-job TMPDIR can be too long for Ray's socket paths.
export RAY_TMPDIR="${RAY_TMPDIR:-/tmp}"
# The default of 30 seconds is too short for nodes that import Ray from a network disk.
export RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT="${RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT:-600}"

# Every node reads the token from your home directory.
[[ -f ~/.ray/auth_token ]] || ray get-auth-token --generate > /dev/null

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address="${nodes[0]}:6379"

# `ray symmetric-run` exits with 0 when `ray start` fails, so the sweep's own exit status is written
# to a file. This script and the sweep both run on the first node.
status_file=$(mktemp ~/.ray/ray-fair-status.XXXXXX)
trap 'rm -f "$status_file"' EXIT

# The first node becomes the head, and runs the sweep once the others have joined.
# shellcheck disable=SC2016 # The inner shell expands these parameters.
srun ray symmetric-run --address "$address" --min-nodes "$SLURM_JOB_NUM_NODES" \
    -- bash -c '"${@:2}"; echo $? > "$1"' bash "$status_file" \
    env RAY_ADDRESS="$address" python -m ray_fair.sweep "$@" || true

if [[ ! -s $status_file ]]; then
    echo "Error: the sweep did not run to its end, because Ray failed to start or was stopped." >&2
    exit 1
fi
exit "$(< "$status_file")"
