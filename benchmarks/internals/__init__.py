"""Benchmark support that depends on Scaler's non-public modules: the wire protocol and the scheduler core."""
