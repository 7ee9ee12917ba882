"""Embedding models, which turn texts into vectors, and rerankers, which score them."""
