"""The time and peak memory of export and check, beside the stock flow's int8 export.

    python benchmarks/turnaround.py [MODEL.py...]

Each is a fresh process; memory is that of the largest process in it. Without models, it shows how
export grows with ten times the depth and ten times the calibration samples.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.support.files import scratch_dir

STOCK = """
import sys
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.loading import load_model
from deploykit.formats.config.source import ModelSource
model = load_model(ModelSource.parse(sys.argv[1]), {})
stock_program(model, NumberFormat.INT8, [model.signature.example])
"""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * self.body(x)


def build(depth: int = 5) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(depth))).eval(), (torch.randn(1, 16, 64, 64),)


def measure(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    print(
        f"| {label} | {seconds:.0f} s | {usage.ru_maxrss / 1024:.0f} MB | exit {code} |", flush=True
    )


def main() -> None:
    with scratch_dir() as folder:
        export = ("-m", "deploykit", "export", "--precision", "int8", "-o", folder / "artifact")
        for model in map(Path, sys.argv[1:]):
            measure(f"{model.stem}, stock", "-c", STOCK, model)
            measure(f"{model.stem}, check", "-m", "deploykit", "check", model)
            measure(f"{model.stem}, export", *export, "--no-cache", model)
            measure(f"{model.stem}, export again", *export, model)
        for depth, samples in [] if sys.argv[1:] else ((5, 40), (50, 40), (5, 400)):
            np.save(
                folder / "samples.npy",
                np.random.default_rng(0).standard_normal((samples, 16, 64, 64), "float32"),
            )
            options = (
                "--model-arg",
                f"depth={depth}",
                "--calibration",
                folder / "samples.npy",
                "--min-sqnr",
                10,
            )
            measure(f"depth {depth}, {samples} samples", *export, "--no-cache", *options, __file__)


if __name__ == "__main__":
    main()
