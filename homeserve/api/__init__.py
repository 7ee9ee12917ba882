"""The HTTP API. Each dialect (OpenAI, Ollama, ...) only translates to and from `chat`'s own types."""
