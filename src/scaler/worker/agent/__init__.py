"""The import path that opengris-parfun uses to detect a worker. The agent itself is `worker/group/agent.py`."""
