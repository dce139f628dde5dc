"""Every private name of xarray that the integration uses. They are (module, name) pairs, as xarray is optional."""

# With `compute=False`, this task closes the file handle of the client after the writes.
CLOSE_STORE_FUNCTION = ("xarray.backends.api", "_finalize_store")
SERIALIZABLE_LOCK_CLASS = ("xarray.backends.locks", "SerializableLock")
