"""Rearrange arrays of any size at the speed of a plain copy."""
