"""Start child processes, talk to them, and keep them running."""
