"""Files and object stores: reading by range, and writing atomically."""
