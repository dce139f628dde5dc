#!/bin/bash
# One worker group in a PBS job, with no Butler:
#   SCALER_ADDRESS=tcp://login1:2345 qsub examples/jobs/pbs.sh
# For Torque, replace `select=1:ncpus=4` with `nodes=1:ppn=4`.
#PBS -N scaler-worker
#PBS -l select=1:ncpus=4
#PBS -l walltime=01:00:00
#PBS -j oe
#PBS -v SCALER_ADDRESS

set -e
# Load modules and activate the environment that has Scaler here: a PBS job does not inherit yours.

# `exec` lets the job's signals reach the worker. `--lifetime` makes it drain and exit before the time limit.
exec scaler worker "${SCALER_ADDRESS:?}" --workers=4 --lifetime=3300
