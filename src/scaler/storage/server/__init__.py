"""The server side of the built-in store."""
