"""Rearrange PyTorch and JAX arrays in ways that their autograd and compilers can follow."""
