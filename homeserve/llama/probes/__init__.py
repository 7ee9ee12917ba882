"""Child processes that put one question to llama.cpp, and end."""
