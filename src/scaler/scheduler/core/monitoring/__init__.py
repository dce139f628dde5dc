"""Read-only views of the scheduler's state, for `scaler status`, the dashboard and metrics."""
