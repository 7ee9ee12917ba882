"""The chat page at /chat: its files, and the routes that it calls."""
