"""OpenAI's Responses API. Each request carries its whole history, but may name recent replies by id."""
