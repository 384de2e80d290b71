"""Shows how the plans and programs of some models differ between two commits.

    python scripts/compare_exports.py OLD [NEW] [--model MODEL.py]... [--target NAME]

Without NEW, the working tree is compared. Without --model, the benchmark models are. A model that
brings no data gets seeded noise. The exit code is 1 if any program differs, so a change that only
moves code must leave it at 0. Exports are kept in deploykit's cache, by the package's content.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

from deploykit import build_runner, load_target
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.protocol import Job
from deploykit.formats.config.target import DEFAULT_TARGET, Target
from deploykit.support.files import (
    cache_dir,
    combined_digest,
    folder_digest,
    scratch_dir,
    sha256_of,
)

ROOT = Path(__file__).parents[1]
# This runs with the package of each commit, so it uses only what every release offers.
EXPORT = """
import json, logging, runpy, sys, time, warnings
from pathlib import Path
import torch
import deploykit

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
for model, folder in json.loads(sys.argv[2]).items():
    sys.path.insert(0, str(Path(model).parent))
    data, names = None, runpy.run_path(model)
    Path(folder).mkdir(parents=True, exist_ok=True)
    if "calibration" not in names:
        example, data = names["build"]()[1], Path(folder, "noise.pt")
        draws = (torch.Generator().manual_seed(seed) for seed in range(1, 17))
        noise = [tuple(torch.randn(x.shape, generator=g) for x in example) for g in draws]
        torch.save(noise, data)
    options, start = deploykit.ExportOptions(calibration=data, cache=False), time.process_time()
    deploykit.export(model, Path(folder, "artifact"), target=sys.argv[1], options=options)
    Path(folder, "seconds").write_text(f"{time.process_time() - start:.0f}")
"""


def exported(commit: str | None, models: list[Path], target: Target) -> list[Path]:
    """Returns a folder for each model, with its artifact and the CPU time of its export."""
    with scratch_dir() as tree:
        if commit:
            command = ["git", "archive", commit]
            archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(tree, filter="data")
        source = tree if commit else ROOT
        code = "".join(folder_digest(source / "deploykit", kind) for kind in ("*.py", "*.json"))
        keys = (combined_digest({target.name: code, it.name: sha256_of(it)}) for it in models)
        folders = [cache_dir() / "benchmark" / "commits" / key for key in keys]
        missing = {
            str(model.absolute()): str(folder)
            for model, folder in zip(models, folders, strict=True)
            if not (folder / "seconds").exists()
        }
        command = [sys.executable, "-P", "-c", EXPORT, target.name, json.dumps(missing)]
        if missing:
            subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True)
    return folders


def described(folder: Path, target: Target) -> str:
    artifact, counted = folder / "artifact", folder / "counts"
    manifest = json.loads((artifact / "manifest.json").read_text())
    if not counted.exists():
        inputs = [np.load(artifact / f"input{at}.npy") for at in range(len(manifest["inputs"]))]
        emulator = Emulator(CORES[str(target.emulated_cpu)], target.abi)
        job = Job(program=artifact / "model.pte", inputs=inputs)
        measurement, trace = trace_job(emulator, build_runner(target.abi), job)
        counts = trace.counts(measurement.iterations[0].wall_ns)
        counted.write_text(f"{counts.cycles / 1e6:.2f} | {counts.instructions / 1e6:.2f}")
    shares = ", ".join(f"{name} {part:.0%}" for name, part in manifest["layer_precisions"].items())
    size_mb = (artifact / "model.pte").stat().st_size / 1e6
    figures = f"{size_mb:.2f} | {manifest['verification']['sqnr_db']:.1f}"
    return f"{counted.read_text()} | {figures} | {(folder / 'seconds').read_text()} | {shares}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--model", action="append", type=Path)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    arguments = parser.parse_args()
    models = arguments.model or sorted((ROOT / "benchmarks" / "models").glob("*.py"))
    target, commits = load_target(arguments.target), (arguments.old, arguments.new)
    sides = [exported(commit, models, target) for commit in commits]
    print("| model | commit | M cycles | M instructions | MB | dB | CPU s | multiply-adds |")
    print("|---" * 8 + "|")
    differing = 0
    for model, *folders in zip(models, *sides, strict=True):
        if len({sha256_of(folder / "artifact" / "model.pte") for folder in folders}) == 1:
            print(f"| {model.stem} | the same program |")
            continue
        differing += 1
        for commit, folder in zip(commits, folders, strict=True):
            print(f"| {model.stem} | {commit or 'now'} | {described(folder, target)} |", flush=True)
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
