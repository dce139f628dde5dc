"""The scheduler's state machine, with no I/O and no clock: `Scheduler.handle` takes events and returns commands.

`client_events` and `group_events` interpret messages, and `transitions` makes every change of a task's state.
`dispatcher` assigns queued tasks in batches, and asks `placement` which task and which worker come next.
`object_directory` and `ownership` count references, and `recovery` rebuilds the state after a restart.
"""
