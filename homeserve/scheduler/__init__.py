"""Decide what each engine step computes. Nothing here does I/O or depends on which model is loaded."""
