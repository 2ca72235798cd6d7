"""Dask arrays with `array.query-planning` on, which must be set before dask.array is imported."""

import os
import subprocess
import sys

from tests.support import ROOT

# The others inspect layers, or prepare their input with what dask lacks in this mode.
SHARED = {
    "test_dask_arrays.py": [
        *[f"test_random_chains[{seed}]" for seed in range(6)],
        "test_functions_take_and_return_dask_arrays",
        "test_regions_patterns_and_packed_layouts",
        "test_dtypes_move_bit_for_bit",
        "test_chunks_follow_their_axes",
        "test_a_stored_corner_turn_reads_each_chunk_once",
        "test_upstream_tasks_run_once",
        "test_blocks_that_a_stride_skips_are_not_computed",
        "test_a_persisted_array_is_not_computed_again",
        "test_names_are_deterministic_and_tell_values_apart",
    ],
    "test_storing_dask.py": [
        "test_any_chunks",
        "test_a_region_with_seams",
        "test_a_round_trip_is_stored_from_its_source",
    ],
}


def test_with_query_planning():
    tests = [f"tests/cluster/{file}::{name}" for file, names in SHARED.items() for name in names]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/cluster/with_query_planning.py", *tests],
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
