"""Arrays at rest: reading and writing boxes of files, stores and memory."""
