"""Every CPU benchmark, one after another: about two hours, and 60 GiB of temporary files."""

import shutil
import subprocess
import sys

from benchmarks.workloads import WORKLOADS

TENFOLD = [name for name in WORKLOADS if "tenfold" in name]
VARIANTS = [name for name in WORKLOADS if "-" in name and name not in TENFOLD]
RUNS = [
    ["kernels"],
    ["calls"],
    ["frameworks"],
    ["dask_calls"],
    ["defaults"],
    ["defaults", "D1", "--cold"],
    ["out_of_core", "W1", "W1z", "W2", "W3"],
    ["out_of_core", *VARIANTS, "--tools", "draster"],
    ["out_of_core", *TENFOLD, "--tools", "draster", "--repeat", "1"],
    ["shuffle", "--tenfold"],
    ["planning", "--peers"],
    ["real_files", "--repeat", "1"],
    ["xarray_job", "--repeat", "1"],
    ["checkpoints"],
    ["archives"],
    ["pyramids", "--tenfold"],
    ["cluster"],
    ["s3"],
]

for name, *arguments in RUNS:
    print(f"\n## {name} {' '.join(arguments)}\n", flush=True)
    if name == "s3" and not shutil.which("weed"):
        print("Skipped: SeaweedFS's `weed` is not on PATH.")
        continue
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
