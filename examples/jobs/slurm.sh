#!/bin/bash
# One worker group in a SLURM job, with no Butler:
#   SCALER_ADDRESS=tcp://login1:2345 sbatch examples/jobs/slurm.sh
#SBATCH --job-name=scaler-worker
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00

set -e
# Load modules and activate the environment that has Scaler here.

# `exec` lets the job's signals reach the worker. `--lifetime` makes it drain and exit before the time limit.
exec scaler worker "${SCALER_ADDRESS:?}" --workers=4 --lifetime=3300
