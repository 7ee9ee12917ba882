"""llama-server's own dialect: `/infill` and `/completion` for editors, and `/props`."""
