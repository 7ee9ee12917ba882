"""Sources of drafts for speculative decoding. The scheduler takes those offers that save time."""
