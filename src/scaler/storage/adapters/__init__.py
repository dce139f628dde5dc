"""One module for each type of store. Each defines `connect(url)`, which returns a connected `Store`."""
