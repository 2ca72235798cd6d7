"""Opening files as arrays and groups, joining them, and editing groups."""
