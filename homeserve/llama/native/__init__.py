"""llama.cpp through ctypes. Only children import it, as it aborts on errors and holds a GPU until exit."""
