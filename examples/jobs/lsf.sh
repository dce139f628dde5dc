#!/bin/bash
# One worker group in an LSF job, with no Butler. bsub reads the options below only from standard input:
#   SCALER_ADDRESS=tcp://login1:2345 bsub < examples/jobs/lsf.sh
#BSUB -J scaler-worker
#BSUB -n 4
#BSUB -R "span[hosts=1]"
#BSUB -W 1:00
#BSUB -o scaler-worker-%J.log

set -e
# Load modules and activate the environment that has Scaler here.

# `exec` lets the job's signals reach the worker. `--lifetime` makes it drain and exit before the time limit.
exec scaler worker "${SCALER_ADDRESS:?}" --workers=4 --lifetime=3300
