"""llama.cpp through ctypes. Only children import this: it aborts on errors, and frees a GPU only on exit."""
