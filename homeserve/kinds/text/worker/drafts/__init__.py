"""Sources of drafts for speculative decoding. Each offers drafts, and the scheduler takes those that pay."""
