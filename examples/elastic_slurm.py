"""Runs a parameter sweep in SLURM jobs that the Butler submits on demand and cancels afterwards.

On a login node, set `advertise` in examples/slurm.toml and run `scaler up examples/slurm.toml`. In another terminal:

    SCALER_ADDRESS=tcp://127.0.0.1:2345 python examples/elastic_slurm.py
"""

import os
import random
from collections import Counter
from statistics import mean

from scaler import Client

LATTICE_SIZE, TRIAL_COUNT = 40, 50
DENSITIES = [0.50, 0.55, 0.60, 0.65, 0.70]


def simulate_percolation(density, seed):
    """Return whether a random lattice of `density` and `seed` connects top to bottom, and this task's SLURM job ID."""
    rng = random.Random(seed)
    unvisited = {
        (row, column) for row in range(LATTICE_SIZE) for column in range(LATTICE_SIZE) if rng.random() < density
    }
    visited = [site for site in unvisited if site[0] == 0]
    for row, column in visited:
        neighbours = unvisited & {(row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)}
        unvisited -= neighbours
        visited += neighbours
    return any(row == LATTICE_SIZE - 1 for row, _ in visited), os.environ.get("SLURM_JOB_ID")


with Client() as client:
    futures_by_density = {
        density: [client.submit(simulate_percolation, density, seed) for seed in range(TRIAL_COUNT)]
        for density in DENSITIES
    }
    for density, futures in futures_by_density.items():
        print(f"At density {density:.2f}, {mean(future.result()[0] for future in futures):.0%} percolate.")
    job_ids = [future.result()[1] for futures in futures_by_density.values() for future in futures]
    for job_id, task_count in Counter(job_ids).items():
        print(f"Job {job_id} ran {task_count} tasks.")
