"""TIFF, through tifffile. Its modules import tifffile, so import them on first use."""
