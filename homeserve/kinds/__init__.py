"""The kinds of model that can be served. Each has a folder, and shares the modules beside it."""
