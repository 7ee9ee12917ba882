"""Install an engine: a folder of llama.cpp's libraries, kept only if it computes correctly on this box."""
