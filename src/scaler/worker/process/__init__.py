"""A Python worker process, which runs the tasks that its agent gives it."""
