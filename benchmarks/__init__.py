"""Benchmarks of Scaler and its peers (Ray, Dask, Parsl and others): `python -m benchmarks --help`.

To add workloads, write a module in `suites/` and list it in `__main__.py`. To add an engine, write a module in
`adapters/` and list it in `engines.py`. Code that depends on Scaler's non-public modules belongs in `internals/`.

`suites/`, `adapters/`, `workload.py`, `measurement.py`, `targets.py` and `sampling.py` also run in the peers' virtual
environments. They count toward every engine's startup time and memory, so they import large libraries lazily.
"""
