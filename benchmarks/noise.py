"""Writes the calibration data of the benchmarks for a model with random weights.

python benchmarks/noise.py MODEL.py DATA.pt
"""

import sys

import torch

from deploykit.formats.config.source import ModelSource
from deploykit.frontend.loading import Model, load_model
from deploykit.frontend.structure import Tensors

CALIBRATION_SEEDS, UNSEEN_SEEDS = range(1, 17), range(101, 105)


def noise(model: Model, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(part.shape, generator=generator) for part in model.signature.example)


def main(model_file: str, data_file: str) -> None:
    model = load_model(ModelSource.parse(model_file), {})
    torch.save([noise(model, seed) for seed in CALIBRATION_SEEDS], data_file)


if __name__ == "__main__":
    main(*sys.argv[1:3])
