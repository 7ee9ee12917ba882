"""The kinds of model that can be served. Each has a folder here, and a row in `table`."""
