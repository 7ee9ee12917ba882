"""Get an engine for this box: a folder of llama.cpp's libraries, kept only once it has computed correctly."""
