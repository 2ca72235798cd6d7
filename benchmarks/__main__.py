"""Every CPU benchmark, one after another: about two hours, and 70 GiB of temporary files."""

import shutil
import subprocess
import sys

RUNS = [
    ["kernels"],
    ["out_of_core"],
    ["out_of_core", "W1-tenfold", "W1-tenfold-long", "--tools", "draster", "--repeat", "1"],
    ["planning", "--peers"],
    ["real_files"],
    ["xarray_job"],
    ["cluster"],
    ["s3"],
]

for name, *arguments in RUNS:
    print(f"\n## {name} {' '.join(arguments)}\n", flush=True)
    if name == "s3" and not shutil.which("weed"):
        print("Skipped: SeaweedFS's `weed` is not on PATH.")
        continue
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
