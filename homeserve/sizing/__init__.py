"""Estimate the memory that the models would need, and compare it with what the box has free."""
