"""Views of a cluster's status: the dashboard, Prometheus metrics and terminal output. Each is imported on demand."""
