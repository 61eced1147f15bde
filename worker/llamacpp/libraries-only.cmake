# Included in llama.cpp's build. llama-cpp-python forces this option on in the cache, and never loads
# the library, which takes much of the time to compile. A plain variable outranks the cache.
set(LLAMA_BUILD_COMMON OFF)
