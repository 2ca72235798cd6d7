"""What a lazy array is made of, and how a box of it is evaluated."""
