"""llama.cpp through ctypes. Only child processes import this: it aborts on many errors."""
