"""The tokenizer process: it holds the vocabulary and the chat template, and no weights."""
