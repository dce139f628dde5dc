"""Selects the next task and the next worker, by requirements, priority, data locality and time limits."""
