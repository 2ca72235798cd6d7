"""Files and object stores: reading by range, writing atomically, locking and publishing."""
