"""The load generator: send a workload to any OpenAI-compatible server, and time it as a client does."""
