"""Processes that put one question to llama.cpp, and end."""
