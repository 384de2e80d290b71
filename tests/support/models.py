"""Small models for tests, as files and in memory."""

import textwrap
from pathlib import Path

import torch
from torch import nn

from deploykit import ExportOptions, load_target, open_artifact
from deploykit.exporting.exporter import Exporter
from deploykit.formats.recipe import Recipe
from deploykit.frontend.loading import model_of
from deploykit.support.accuracy import sqnr_db

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
BENCHMARKS = ROOT / "benchmarks" / "models"

CONV_NET = """
def build(width=16):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 7, padding=3, groups=width),
        nn.ReLU(),
        nn.Conv2d(width, 8, 1),
    )
    return model.eval(), (torch.randn(1, 3, 24, 24),)

def calibration():
    return torch.randn(8, 1, 3, 24, 24, generator=torch.Generator().manual_seed(1))
"""


def write_model(path, body):
    imports = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
    path.write_text(imports + textwrap.dedent(body))
    return path


class Function(nn.Module):
    """`function(*inputs)`, which may call the layers given."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs)


def randomized(module):
    """With norms that are not the identity."""
    for part in module.modules():
        if "Norm" in type(part).__name__:
            for name, tensor in part.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(
                        *((0.5, 1.5) if name in ("weight", "running_var") else (-0.3, 0.3))
                    )
    return module.eval()


def like(example, seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        torch.randn(it.shape, generator=generator) if it.is_floating_point() else it.flip(-1)
        for it in example
    )


def export_module(module, example, folder, *, samples=8, target="arm64-dotprod", **options):
    """Exports with random calibration data like the example, unless `samples` is 0 or a list."""
    data = [like(example, seed) for seed in range(samples)] if isinstance(samples, int) else samples
    name = options.pop("name", "model")
    extras = {key: options.pop(key, None) for key in ("dynamic_shapes", "output_kinds")}
    model = model_of(
        name, module.eval(), example, calibration=(lambda: data) if data else None, **extras
    )
    chosen = ExportOptions(**options)
    with Exporter(model, load_target(target), chosen) as exporter:
        return exporter.export(Recipe.of(chosen), folder)


def worst_db(artifact, module, calls, **keywords):
    """The lowest SQNR of an artifact's one output, when it and the module get these calls."""
    with open_artifact(artifact) as run, torch.no_grad():
        return min(sqnr_db(module(*call).numpy(), run(*call, **keywords)[0]) for call in calls)


def linear_artifact(width, folder):
    example = (torch.randn(32, width),)
    export_module(nn.Linear(width, width), example, folder, name=folder.name, precision="fp32")
    return folder
