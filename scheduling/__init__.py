"""The planner and all dask code. Private: use `draster.plan` and `draster.store`."""
