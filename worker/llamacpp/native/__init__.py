"""llama.cpp's C API. Raw pointers go no further than this package."""
