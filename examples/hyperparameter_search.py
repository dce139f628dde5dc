"""A random search for a digit classifier that stops when one reaches the target accuracy. Requires scikit-learn.

python examples/hyperparameter_search.py
"""

import random
from concurrent.futures import as_completed

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from scaler import Client, TaskTimeoutError

TRIAL_COUNT, TARGET_ACCURACY = 60, 0.97


def compute_accuracy(digits, parameters):
    return cross_val_score(SVC(**parameters), *digits, cv=3).mean()


rng = random.Random(1)
candidates = [{"C": 10 ** rng.uniform(-2, 3), "gamma": 10 ** rng.uniform(-6, -1)} for _ in range(TRIAL_COUNT)]

with Client() as client:
    digits = client.send_object(load_digits(return_X_y=True))
    client_with_timeout = client.options(timeout=120)
    trials = {client_with_timeout.submit(compute_accuracy, digits, parameters): parameters for parameters in candidates}
    best_accuracy, best_parameters = 0, None
    for trial in as_completed(trials):
        if not isinstance(trial.exception(), TaskTimeoutError) and trial.result() > best_accuracy:
            best_accuracy, best_parameters = trial.result(), trials[trial]
        if best_accuracy >= TARGET_ACCURACY:
            break
    cancelled_count = sum(trial.cancel() for trial in trials)

print(f"Best accuracy: {best_accuracy:.3f}, with {best_parameters}.")
print(f"{cancelled_count} of {TRIAL_COUNT} trials were cancelled.")
