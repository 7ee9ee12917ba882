"""Load YAML, environment variables and flags into validated, immutable settings, and save changes."""
