"""Decide which models are loaded, and which of them may compute. Nothing here does I/O."""
