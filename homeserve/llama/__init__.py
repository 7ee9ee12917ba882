"""All that calls llama.cpp or names its version. It runs only in child processes: see `native`."""
