"""Chat models, which write text and may read pictures."""
