"""Run draster from a checkout. Needs only Python: the first use makes `.venv` and installs."""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"

# For each command: the extras it needs, and the modules it runs.
COMMANDS = {
    "demo": ("", [["draster", "demo"]]),
    "test": (
        "test",
        [
            ["ruff", "check"],
            ["ruff", "format", "--check"],
            ["mypy"],
            ["pytest", "-q", "-rs", "-n", "3", "--dist", "loadfile"],
        ],
    ),
    "bench": ("test,benchmarks", [["benchmarks"]]),
}


def install(extras: str, packages: list[str]) -> None:
    if not PYTHON.exists():
        venv.create(VENV, symlinks=True, with_pip=True)
    wanted = ["-e", f".[{extras}]" if extras else ".", *packages]
    state = hashlib.sha256(repr(wanted).encode() + (ROOT / "pyproject.toml").read_bytes())
    stamp = VENV / f"installed-{state.hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing into {VENV}; this takes a minute or two.", flush=True)
        run(["pip", "install", "--quiet", *wanted])
        stamp.touch()


def run(command: list[str]) -> None:
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    # Tests start hundreds of processes, each of which would otherwise compile the source again.
    env = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    status = subprocess.call([PYTHON, "-m", *command], cwd=ROOT, env=env)
    if status:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="also install this, such as torch, whose tests skip without it",
    )
    options = parser.parse_args()
    extras, steps = COMMANDS[options.command]
    install(extras, options.packages)
    for step in steps:
        run(step)


if __name__ == "__main__":
    main()
