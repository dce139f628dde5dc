"""Starts worker processes, which run either Python or an external program."""
