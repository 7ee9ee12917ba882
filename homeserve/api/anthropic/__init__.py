"""Anthropic's dialect: `/v1/messages` and its `count_tokens`."""
