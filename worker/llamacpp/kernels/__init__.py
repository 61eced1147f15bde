"""Our own CPU kernels, in C++: attention, quantized matrix products and sampling."""
