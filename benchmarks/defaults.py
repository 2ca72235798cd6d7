"""Jobs with default settings: draster beside its rivals, in turns, each run in a new process.

Times leave imports out, and include the wait for the disk.

    python -m benchmarks.defaults [CASE...] [--cold] [--repeat 3] [--folder DIR] [--steps N]
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import default_cases
from benchmarks.default_cases import CASES, MiB
from benchmarks.out_of_core import files, resident_mib, set_cache, touch_free_memory


def child(name, steps, tool, source, target, cold, check):
    case = dataclasses.replace(CASES[name], steps=int(steps))
    run = getattr(default_cases, tool)(case, source, target)
    touch_free_memory(case.nbytes + 256 * MiB, Path(target).parent)
    set_cache(Path(source), cold == "True")
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident_mib("VmRSS"), time.perf_counter()
    result = run()
    figures = {"seconds": time.perf_counter() - start, "peak": resident_mib("VmHWM") - before}
    if check == "True" and tool != "cp":
        case.check(target if result is None else result)
    sizes = [sum(file.stat().st_size for file in files(Path(path))) for path in (target, source)]
    print(json.dumps({**figures, "size": sizes[0] / sizes[1]}))


def measure(name, case, tool, source, cold, check):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        target = Path(folder, "result" + case.target_suffix)
        words = map(str, [name, case.steps, tool, source, target, cold, check])
        command = [sys.executable, "-m", __spec__.name, "--child", *words]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def made(name, case, folder):
    """The source, and a small one that draster loads its libraries with."""
    source = Path(folder, f"{name.replace('-rechunk', '-read')}-{case.steps}{case.suffix}")
    if not (small := Path(f"{source}.small{case.suffix}")).exists():
        case.make(source)
        dataclasses.replace(case, steps=2).make(small)
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[name for name in CASES if "GiB" not in name])
    parser.add_argument("--cold", action="store_true", help="start with the source on disk only")
    parser.add_argument("--repeat", type=int, default=3, help="0 only makes the data")
    parser.add_argument("--folder", help="keep the sources here, for the next run")
    parser.add_argument("--steps", type=int, help="another length for the first axis")
    parser.add_argument("--no-check", dest="check", action="store_false")
    options = parser.parse_args()
    print("Seconds, the best of the runs (peak resident growth in MiB).\n")
    print("| Case | draster | Rivals | Over the best rival | Goal | Size over the source's |")
    print("|---" * 6 + "|")
    for name in options.cases:
        case = dataclasses.replace(CASES[name], steps=options.steps or CASES[name].steps)
        tools = ["draster", *[rival.__name__ for rival in case.rivals]]
        tools = [tool for tool in tools if tool != "nccopy" or shutil.which(tool)]
        runs = {tool: [] for tool in tools}
        with tempfile.TemporaryDirectory() as folder:
            source = made(name, case, options.folder or folder)
            for turn in range(options.repeat):
                for tool in tools:
                    check = options.check and not turn
                    runs[tool].append(measure(name, case, tool, source, options.cold, check))
        if options.repeat:
            best = {tool: min(run["seconds"] for run in runs[tool]) for tool in tools}
            ours, *theirs = [
                f"{best[t]:.2f} ({max(r['peak'] for r in runs[t]):.0f})" for t in tools
            ]
            rivals = ", ".join(map(" ".join, zip(tools[1:], theirs, strict=True)))
            ratio = best.pop("draster") / min(best.values())
            size = runs["draster"][0]["size"]
            cells = [name + " cold" * options.cold, ours, rivals, f"{ratio:.2f}", case.goal]
            print(f"| {' | '.join(cells)} | {f'{size:.2f}' if size else ''} |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
