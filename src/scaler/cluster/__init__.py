"""Local clusters, and the supervision of a cluster's processes."""
