"""The embedder process: texts in, vectors or scores out."""
