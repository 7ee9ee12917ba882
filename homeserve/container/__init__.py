"""The image's entry point and health check."""
