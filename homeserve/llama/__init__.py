"""llama.cpp, kept in child processes: it aborts on many errors and frees a GPU fully only on exit."""
