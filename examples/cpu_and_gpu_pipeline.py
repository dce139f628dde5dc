"""A two-stage pipeline: any worker preprocesses signals, and GPU workers match them against templates.

Run `scaler up examples/local.toml`, and then in another terminal:

    SCALER_ADDRESS=tcp://127.0.0.1:2345 python examples/cpu_and_gpu_pipeline.py

The Butler starts each pool's workers when its stage has queued tasks. Requires NumPy, and uses CuPy if installed.
"""

import importlib.util

import numpy as np

from scaler import Client

BATCH_COUNT, SIGNALS_PER_BATCH, SAMPLES_PER_SIGNAL, TEMPLATE_COUNT = 12, 200, 1024, 64


def make_templates():
    time = np.linspace(0, 1, SAMPLES_PER_SIGNAL)
    return np.sin(np.outer(np.linspace(40, 400, TEMPLATE_COUNT), time + time**2))


def generate_batch(seed, templates):
    """Return noisy, mean-centered copies of `templates` chosen by `seed`, and the template index of each."""
    rng = np.random.default_rng(seed)
    template_indexes = rng.integers(TEMPLATE_COUNT, size=SIGNALS_PER_BATCH)
    offsets = rng.normal(size=(SIGNALS_PER_BATCH, 1))
    signals = templates[template_indexes] + rng.normal(offsets, 2, (SIGNALS_PER_BATCH, SAMPLES_PER_SIGNAL))
    return signals - signals.mean(axis=1, keepdims=True), template_indexes


def count_matches(batch, templates):
    """Return how many signals in `batch` correlate best with their own entry of `templates`."""
    array_module = importlib.import_module("cupy") if importlib.util.find_spec("cupy") else np
    signals, template_indexes = map(array_module.asarray, batch)
    return int(((signals @ array_module.asarray(templates).T).argmax(axis=1) == template_indexes).sum())


with Client() as client:
    gpu_client = client.options(tags=["gpu:nvidia"])
    templates = client.submit(make_templates)
    batches = [client.submit(generate_batch, seed, templates) for seed in range(BATCH_COUNT)]
    match_counts = [gpu_client.submit(count_matches, batch, templates) for batch in batches]
    print(f"Found {client.submit(sum, match_counts).result()} of {BATCH_COUNT * SIGNALS_PER_BATCH} signals.")
