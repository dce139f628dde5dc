"""Objects stored as files on this machine, in shared memory or spilled to disk."""
