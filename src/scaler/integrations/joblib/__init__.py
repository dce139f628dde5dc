"""A joblib back end. Importing this package registers it under the name "scaler"."""

from joblib import register_parallel_backend

from scaler.integrations.joblib.backend import ScalerBackend

__all__ = ["ScalerBackend"]

register_parallel_backend("scaler", ScalerBackend)
