"""The client. A task passes through `submitter`, `task_serializer`, `session`, `core` and `transport`."""
