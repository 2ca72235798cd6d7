"""Running a plan as dask tasks, on threads or a cluster, with a journal."""
