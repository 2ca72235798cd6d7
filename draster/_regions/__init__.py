"""Compute with boxes, grids and regions. This is integer geometry, with no I/O."""
