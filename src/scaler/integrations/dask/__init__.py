"""A Dask scheduler, which `Submitter.get` uses for Dask graphs."""

from scaler.integrations.dask.scheduler import is_dask_graph, run_dask_graph

__all__ = ["is_dask_graph", "run_dask_graph"]
