"""Integer geometry: boxes, grids and regions. No I/O."""
