"""Sources of drafts. Each says what it could offer, and the scheduler decides whether that pays."""
