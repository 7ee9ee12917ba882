"""Play a workload against any OpenAI-compatible server, and measure what a client sees."""
