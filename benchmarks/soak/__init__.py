"""The soak test: many requests against a private daemon that is swapped, reloaded, killed and frozen."""
