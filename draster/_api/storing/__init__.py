"""`store` and `plan`: from a user's arguments to a job."""
