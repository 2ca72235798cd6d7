"""The planner: shapes and bytes in, passes and slabs out."""
