"""Turn messages into a prompt, and a reply's tokens into text, reasoning and tool calls."""
