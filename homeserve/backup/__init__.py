"""Save what cannot be downloaded again in one file, and bring it back."""
