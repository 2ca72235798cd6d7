"""The functions that `draster` exports: the array API standard's, and its own."""
