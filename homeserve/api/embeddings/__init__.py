"""Embeddings and reranking, in the dialects of OpenAI, Ollama and Cohere."""
