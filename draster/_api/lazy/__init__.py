"""The lazy array, `draster.Array`, and its methods."""
