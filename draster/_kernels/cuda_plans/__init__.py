"""Choose the CUDA kernel for a region, and its arguments. This needs no GPU."""
