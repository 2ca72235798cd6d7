"""One module or package for each file format, and the registry that finds them."""
