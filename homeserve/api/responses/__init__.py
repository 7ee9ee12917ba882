"""OpenAI's Responses API, with no state: each request carries its whole history."""
