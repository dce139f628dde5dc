"""The `width` suite: usage patterns that the `peers` suite does not cover. `suite.py` is the script that lists them.

Task functions are parameters of the `time_*` functions, because only a function of that script is pickled by value.
"""
