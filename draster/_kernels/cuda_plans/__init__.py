"""Which CUDA kernel moves a region, and with what arguments. Integer geometry: needs no GPU."""
