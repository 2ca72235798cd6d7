"""Split SmolLM2-135M into three tensor-parallel ranks and merge it back, beside PyTorch.

draster runs the code and the command of docs/weights.md. Each run is a new process, starts with a
warm cache and waits for the disk. Every result is compared bit for bit.

    python -m benchmarks.checkpoints [--repeat 5] [--layers 30]
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL, SOURCE = "HuggingFaceTB/SmolLM2-135M", "SmolLM2-135M/model.safetensors"
RANKS = 3
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
AXES = {"embed_tokens": 0, "o_proj": 1, "down_proj": 1}
MiB = 2**20


def tiny_model():
    """Two layers of the same structure: nine query heads and three key heads, of two values."""
    import torch

    attention = {"q_proj": (18, 18), "k_proj": (6, 18), "v_proj": (6, 18), "o_proj": (18, 18)}
    mlp = {"gate_proj": (48, 18), "up_proj": (48, 18), "down_proj": (18, 48)}
    shapes = {"embed_tokens": (30, 18), "norm": (18,)}
    for layer in range(2):
        shapes |= {f"layers.{layer}.self_attn.{name}": shape for name, shape in attention.items()}
        shapes |= {f"layers.{layer}.mlp.{name}": shape for name, shape in mlp.items()}
        shapes[f"layers.{layer}.input_layernorm"] = (18,)
    seeded = torch.Generator().manual_seed(0)
    return {
        f"model.{name}.weight": torch.randn(shape, generator=seeded).bfloat16()
        for name, shape in shapes.items()
    }


def rank_of(model, rank):
    import torch

    mine = {}
    for name, x in model.items():
        kind = name.split(".")[-2]
        fused = next((new for new, parts in FUSED.items() if kind in parts), None)
        if not fused:
            mine[name] = x.chunk(RANKS, AXES[kind])[rank].contiguous() if kind in AXES else x
        elif kind == FUSED[fused][0]:
            parts = [model[name.replace(kind, part)].chunk(RANKS)[rank] for part in FUSED[fused]]
            mine[name.replace(kind, fused)] = torch.cat(parts)
    return mine


def save_safetensors(tensors, path):
    from safetensors.torch import save_file

    save_file(tensors, path, {"format": "pt"})
    with open(path) as file:
        os.fsync(file.fileno())


def save_ranks(model, folder):
    import torch

    os.mkdir(folder)
    for rank in range(RANKS):
        torch.save(
            {n: x.clone() for n, x in rank_of(model, rank).items()}, f"{folder}/rank{rank}.pt"
        )


def check(path, expected):
    import torch
    from safetensors.torch import load_file

    found = load_file(path)
    assert found.keys() == expected.keys(), path
    for name, x in expected.items():
        assert (found[name].dtype, found[name].shape) == (x.dtype, x.shape), name
        assert torch.equal(found[name].view(torch.uint8), x.view(torch.uint8)), name


def from_guide(heading):
    section = (ROOT / "docs/weights.md").read_text().partition(f"## {heading}")[2]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "")


def load_draster():
    """Import what a job needs, as `import torch` does for its own."""
    import draster as dr
    from draster import _kernels

    _kernels.host_kernels(_kernels.COMPILING_BYTES)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        x = dr.open(SOURCE, "model.embed_tokens.weight")[:4096]
        dr.store(
            [{"a": x[:, :9]}, {"a": x.T}], [f"{folder}/{n}.safetensors" for n in "ab"], sync=False
        )


def split_draster():
    code = from_guide("Split a model")
    return lambda: exec(code, {})


def merge_draster():
    from draster._cli import commands

    arguments = [*shlex.split(from_guide("Merge the ranks"))[1:], "--quiet"]
    return lambda: commands(arguments, standalone_mode=False)


def split_pytorch():
    from safetensors.torch import load_file

    def run():
        os.mkdir("tp")
        model = load_file(SOURCE)
        for rank in range(RANKS):
            save_safetensors(rank_of(model, rank), f"tp/rank{rank}.safetensors")

    return run


def merge_pytorch():
    import safetensors.torch  # noqa: F401
    import torch

    def run():
        ranks = [torch.load(f"trained/rank{n}.pt", mmap=True) for n in range(RANKS)]
        model = {}
        for name, first in ranks[0].items():
            kind, parts = name.split(".")[-2], [rank[name] for rank in ranks]
            if kind in FUSED:
                shares = (3, 1, 1) if kind == "qkv_proj" else (1, 1)
                cut = [x.split([n * len(x) // sum(shares) for n in shares]) for x in parts]
                for new, section in zip(FUSED[kind], zip(*cut, strict=True), strict=True):
                    model[name.replace(kind, new)] = torch.cat(section)
            else:
                assert kind in AXES or all(torch.equal(first, x) for x in parts)
                model[name] = torch.cat(parts, AXES[kind]) if kind in AXES else first
        save_safetensors(model, "merged.safetensors")

    return run


def split_cp():
    return lambda: subprocess.run(f"cp {SOURCE} copy && sync copy", shell=True, check=True)


merge_cp = split_cp


def proc(file, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/self/{file}").read_text())[1])


def child(job, tool, loaded):
    run = globals()[f"{job}_{tool}"]()
    if loaded == "True" and tool == "draster":
        load_draster()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, read, start = proc("status", "VmRSS"), proc("io", "rchar"), time.perf_counter()
    run()
    seconds, peak = time.perf_counter() - start, proc("status", "VmHWM")
    figures = {"seconds": seconds, "growth": (peak - resident) / 1024, "peak": peak / 1024}
    print(json.dumps(figures | {"read": (proc("io", "rchar") - read) / MiB}))


def measure(job, tool, loaded):
    from benchmarks.out_of_core import touch_free_memory

    shutil.rmtree("tp", ignore_errors=True)
    for name in ("merged.safetensors", "copy"):
        Path(name).unlink(missing_ok=True)
    touch_free_memory(4 * os.path.getsize(SOURCE), ".")
    command = [sys.executable, __file__, "--child", job, tool, str(loaded)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    start = time.perf_counter()
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env={**os.environ, "PYTHONPATH": path}
    )
    return json.loads(done.stdout) | {"process": time.perf_counter() - start}


def main():
    import huggingface_hub
    from safetensors.torch import load_file

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--layers", type=int, default=30, help="keep only this many")
    options = parser.parse_args()
    model = load_file(huggingface_hub.hf_hub_download(MODEL, "model.safetensors"))
    layers = {name: int((re.findall(r"\.(\d+)\.", name) or [0])[0]) for name in model}
    model = {name: x for name, x in model.items() if layers[name] < options.layers}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir(os.path.dirname(SOURCE))
        save_safetensors(model, SOURCE)
        save_ranks(model, "trained")
        os.sync()
        print(f"{MODEL}, {os.path.getsize(SOURCE) / MiB:.0f} MiB. The best of the runs.\n")
        print("| Job | Tool | Process, s | Without imports, s | Peak MiB | Growth | Read MiB |")
        print("|---" * 7 + "|")
        for job in ("split", "merge"):
            runs = {"draster": [], "pytorch": [], "cp": []}
            for turn in range(options.repeat):
                for tool, found in runs.items():
                    found.append(measure(job, tool, loaded=False))
                    if tool == "draster":
                        whole = {key: found[-1][key] for key in ("process", "peak")}
                        found[-1] = measure(job, tool, loaded=True) | whole
                    if not turn and tool != "cp" and job == "merge":
                        check("merged.safetensors", model)
                    elif not turn and tool != "cp":
                        for rank in range(RANKS):
                            check(f"tp/rank{rank}.safetensors", rank_of(model, rank))
            for tool, found in runs.items():
                cells = [f"{min(run[key] for run in found):.2f}" for key in ("process", "seconds")]
                cells += [
                    f"{max(run[key] for run in found):.0f}" for key in ("peak", "growth", "read")
                ]
                cells = {"pytorch": [*cells[:4], "mapped"], "cp": ["", cells[1], "", "", ""]}.get(
                    tool, cells
                )
                print(f"| {job} | {tool} | {' | '.join(cells)} |", flush=True)
        os.chdir(ROOT)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
