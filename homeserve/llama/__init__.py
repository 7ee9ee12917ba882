"""Everything that calls llama.cpp or names its version. The calls run only in child processes."""
