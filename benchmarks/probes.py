"""Programs that each run one of XNNPACK's kernels at several sizes, for calibrate.py."""

import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploykit.backends.xnnpack.kernels.support import is_channels_last, is_delegated
from deploykit.backends.xnnpack.kernels.units import find_units
from deploykit.backends.xnnpack.kernels.work import delegated_work, outside_work
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.lowering.quantize import apply_plan
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.graph.nodes import elements, first_input
from deploykit.graph.normalize import normalize
from deploykit.quantization.calibration import calibrate
from deploykit.quantization.rounding.int4 import round_layers
from deploykit.support.files import cached_folder, combined_digest, sha256_of

Case = tuple[Callable[[Tensor], Tensor], tuple[int, ...]]  # A function and its input's shape.
FLOATS = (NumberFormat.FP32, NumberFormat.FP16)
STATIC = (*FLOATS, NumberFormat.INT8)
MAPS = [(1, 8, 40, 40), (1, 24, 28, 28), (1, 96, 24, 24), (1, 384, 7, 7), (1, 32, 3, 3)]
ROWS = [(400, 16), (100, 64), (64, 256), (16, 1024), (2, 64)]
PLANES = [(40, 784), (96, 196), (256, 64), (24, 1600), (3, 4096), (16, 8)]
SMALL = [(24, 64), (2, 20, 16), (2, 6, 8, 24)]  # For the portable kernels, some of which are slow.
MATRICES = [
    (1, 512, 200), (1, 64, 16), (4, 256, 128), (14, 200, 256), (64, 256, 256), (49, 640, 160),
    (784, 16, 96), (784, 96, 24), (900, 4, 36), (200, 200, 256), (196, 43, 89), (196, 171, 165),
    (400, 24, 8), (400, 36, 24), (8, 768, 128), (100, 64, 384),
]  # fmt: skip
GROUPED = [
    (1, 512, 200), (1, 64, 16), (1, 1024, 512), (1, 256, 1024), (2, 512, 384), (3, 384, 256),
    (4, 256, 128), (14, 192, 256), (64, 256, 256), (49, 640, 160), (784, 32, 96), (400, 96, 24),
    (8, 768, 128), (100, 64, 384),
]  # fmt: skip
CONVOLUTIONS = [
    (3, 32, 3, 1, 40), (3, 19, 3, 1, 30), (3, 40, 4, 1, 20), (16, 16, 3, 1, 24), (64, 64, 3, 1, 12),
    (40, 80, 2, 1, 14), (128, 32, 3, 1, 7), (32, 32, 3, 8, 14), (32, 32, 3, 2, 14),
    (24, 24, 7, 24, 10), (12, 24, 5, 1, 12), (48, 96, 3, 12, 9),
]  # fmt: skip
# On a real core these cost more than their instructions, in starting and storing tiles.
NARROW_POINTWISE = [(24, 36, 1, 4, 64), (48, 24, 1, 4, 48), (96, 144, 1, 4, 24)]
DEPTHWISE = list(itertools.product((8, 19, 36, 96, 200), (2, 3, 5)))


@dataclass(frozen=True)
class Probe:
    kernel: str
    event: str  # Matches the profile's name for it, once for each case.
    precisions: Sequence[NumberFormat]
    cases: Sequence[Case]
    # A conversion sits between two steps: the first in each precision, the second in this one.
    then: NumberFormat | None = None


def _over(function: Callable[[Tensor], Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Case]:
    return [(function, shape) for shape in shapes]


def _conv(inputs: int, outputs: int, kernel: int, groups: int, size: int) -> Case:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)
    return layer, (1, inputs, size, size)


def _with_row(operation: Callable[..., Tensor], shapes: Sequence[tuple[int, int]]) -> list[Case]:
    return [(partial(operation, other=torch.randn(1, shape[1])), shape) for shape in shapes]


def probes(zoom: int) -> Iterator[Probe]:
    tables = [(rows * zoom**2, width) for rows, width in ROWS]
    maps = [(*shape[:2], shape[2] * zoom, shape[3] * zoom) for shape in MAPS]
    convolutions = CONVOLUTIONS + NARROW_POINTWISE * (zoom > 1)
    planes = [(rows, width * zoom**2) for rows, width in PLANES]
    linear = [(nn.Linear(depth, columns), (rows, depth)) for rows, depth, columns in MATRICES]
    yield Probe("gemm", "Fully", (*STATIC, NumberFormat.INT8_DYNAMIC), linear)
    grouped = [(nn.Linear(depth, columns), (rows, depth)) for rows, depth, columns in GROUPED]
    yield Probe("gemm", "Fully", (NumberFormat.INT4,), grouped)
    sums = [(nn.Linear(depth, 1), (rows, depth)) for rows, depth in (*tables, (900, 40), (4, 400))]
    yield Probe("narrow_gemm", "Fully", (*STATIC, NumberFormat.INT8_DYNAMIC), sums)
    yield Probe("igemm", "Convolution", STATIC, [_conv(*it) for it in convolutions])
    dense = [_conv(*it) for it in CONVOLUTIONS if it[3] == 1]
    yield Probe("igemm", "Convolution", (NumberFormat.INT8_DYNAMIC,), dense)
    yield Probe(
        "depthwise", "Convolution", STATIC, [_conv(c, c, k, c, 14 * zoom) for c, k in DEPTHWISE]
    )
    squares = [(4, 64, 64), (12, 32, 32), (2, 128, 32), (8, 16, 64), (1, 100, 20), (3, 49, 96)]
    product = _over(lambda x: torch.bmm(x, x.transpose(1, 2)), squares)
    yield Probe("bmm", "Batch", FLOATS, product)
    yield Probe("add", "Add", STATIC, _with_row(torch.add, tables))
    yield Probe("mul", "Multiply", STATIC, _with_row(torch.mul, tables))
    yield Probe("table", "Invalid|Sigmoid", (NumberFormat.INT8,), _over(torch.sigmoid, tables))
    unary = {"clamp": F.relu, "hardswish": F.hardswish, "exp": torch.exp, "sigmoid": torch.sigmoid}
    for kernel, function in unary.items():
        yield Probe(kernel, f"(?i){kernel}", FLOATS, _over(function, tables))
    yield Probe("gelu", "GELU", (NumberFormat.FP32,), _over(F.gelu, tables))
    yield Probe("softmax", "Softmax", FLOATS, _over(lambda x: x.softmax(-1), tables))
    yield Probe("mean", "Mean", STATIC, _over(lambda x: x.mean((2, 3), keepdim=True), maps))
    yield Probe("max_pool2d", "Max", STATIC, _over(lambda x: F.max_pool2d(x, 3, 2), maps))
    yield Probe("avg_pool2d", "Average", FLOATS, _over(lambda x: F.avg_pool2d(x, 2), maps))
    enlarge = _over(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), maps)
    yield Probe("resize", "Resize", FLOATS, enlarge)
    yield Probe("pad", "Pad", STATIC, _over(lambda x: F.pad(x, (1, 1)), tables))
    yield Probe("copy", "Slice", STATIC, _over(lambda x: x[:, 4:], tables))
    yield Probe(
        "transpose",
        "Transpose",
        STATIC,
        _over(lambda x: x.t(), planes),
    )
    for source, result in itertools.permutations(STATIC, 2):
        yield Probe(
            f"to_{result}", "Convert", (source,), _over(lambda x: x.t()[1:], tables), result
        )
    yield Probe(
        "layer_norm",
        "layer_norm",
        (NumberFormat.FP32,),
        _over(
            lambda x: F.layer_norm(x, x.shape[1:], torch.ones(x.shape[1]), torch.ones(x.shape[1])),
            tables,
        ),
    )
    yield Probe(
        "group_norm",
        "group_norm",
        (NumberFormat.FP32,),
        _over(lambda x: F.group_norm(x, 4, torch.ones(x.shape[1]), torch.ones(x.shape[1])), maps),
    )
    yield Probe(
        "portable",
        "nearest|index",
        (NumberFormat.FP32,),
        _over(lambda x: F.interpolate(x, scale_factor=2.0), maps),
    )
    yield Probe(
        "portable_reduction", "mean", (NumberFormat.FP32,), _over(lambda x: x.mean(-1), tables)
    )
    volumes = _over(
        lambda x: F.conv2d(x, x[:, :, :3, :3]), [(2, 4, 9, 9), (4, 16, 8, 8), (8, 8, 6, 6)]
    )
    yield Probe("portable_convolution", "convolution", (NumberFormat.FP32,), volumes)
    grams = _over(lambda x: torch.mm(x, x.t()), [(16, 64), (64, 32), (40, 200), (8, 512)])
    yield Probe("portable_matmul", r"mm\.out", (NumberFormat.FP32,), grams)
    yield from _portable_probes(zoom)


def _portable_probes(zoom: int) -> Iterator[Probe]:
    """Each family of kernels/outside.py is measured on some of its members, at several ranks."""
    shapes = [(shape[0] * zoom**2, *shape[1:]) for shape in SMALL]
    functions = {
        ("rows", "index_select"): [_along(torch.index_select, 1), _along(torch.index_select, -1)],
        ("index", r"index\.T"): [lambda x: x[..., _order(x, -2)[:, None], _order(x, -1)]],
        ("index_put", "index_put"): [lambda x: x.index_put((_order(x, 0),), x)],
        ("gather", "gather|scatter"): [
            lambda x: x.gather(-1, _order(x, -1).expand(x.shape)),
            lambda x: x.scatter(-1, _order(x, -1).expand(x.shape), x),
        ],
        ("flip", "flip"): [lambda x: x.flip(-1)],
        ("permute", "permute"): [lambda x: x.double().movedim(0, -1)],
        ("repeat", "expand"): [lambda x: x.expand(3, *x.shape), lambda x: x[..., :1].expand_as(x)],
        ("cast", "_to_copy"): [lambda x: x.double(), lambda x: x.long()],
        ("broadcast", "sub"): [lambda x: x.expand(2, *x.shape) - _row(x).double()],
        ("compare", r"gt\."): [lambda x: x > 0, lambda x: x > _row(x)],
        ("where", "where"): [lambda x: x.where(x > 0, -x), lambda x: x.where(_row(x) > 0.5, -x)],
        ("function", "erf|log1p|pow"): [torch.erf, torch.log1p, lambda x: x.abs() ** 1.5],
        ("softmax", "softmax"): [lambda x: x.softmax(-2)],
        ("scan", "cumsum|var"): [lambda x: x.cumsum(-1), lambda x: x.var(-1)],
        ("sum", "sum"): [lambda x: x.sum(-1), lambda x: x.sum(-2)],
        ("strided_reduction", "amax|argmax"): [lambda x: x.amax(-2), lambda x: x.argmax(-2)],
        ("topk", "topk"): [lambda x: x.topk(2)[0], lambda x: x.topk(x.shape[-1])[0]],
    }
    for (family, event), members in functions.items():
        cases = [case for member in members for case in _over(member, shapes)]
        yield Probe(f"portable_{family}", event, (NumberFormat.FP32,), cases)
    maps = [(zoom**2, 4, 12, 12), (zoom**2, 16, 6, 10), (zoom**2, 3, 24, 20), (zoom**2, 32, 9, 8)]
    pools = [partial(F.max_pool2d, kernel_size=2, stride=it, return_indices=True) for it in (1, 2)]
    cases = [(lambda x, pool=pool: pool(x)[1], shape) for pool in pools for shape in maps]
    yield Probe("portable_pool", "max_pool", (NumberFormat.FP32,), cases)
    warp = _over(lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False), maps)
    yield Probe("portable_grid_sample", "grid_sampler", (NumberFormat.FP32,), warp)


def _order(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.shape[axis]).flip(0)


def _row(x: Tensor) -> Tensor:
    return torch.linspace(0.1, 1, x.shape[-1])


def _along(function: Callable[..., Tensor], axis: int) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x, axis, _order(x, axis))


class _Cases(nn.Module):
    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        self.functions = [function for function, _ in cases]
        self.layers = nn.ModuleList(it for it in self.functions if isinstance(it, nn.Module))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [function(x) for function, x in zip(self.functions, inputs, strict=True)]


def build_probe(probe: Probe, precision: NumberFormat, cases: Sequence[Case], folder: Path) -> None:
    model = model_of("probe", _Cases(cases).eval(), tuple(torch.randn(it) for _, it in cases))
    example = model.signature.example
    module = normalize(functional_graph(capture(model)))
    results = module.graph.output_node().all_input_nodes
    plan = {
        it: probe.then if probe.then and it.output in results else precision
        for it in find_units(module.graph)
    }
    in_int4 = [unit.head for unit in plan if precision is NumberFormat.INT4]
    round_layers(module, in_int4, lambda: [example], {})
    forward = (apply_plan(module, plan, calibrate(module, [example])), example, None)
    program = lower_methods({"forward": forward}, {}, None, shares_state=False)
    sizes = []
    for node in results:
        if probe.then or probe.kernel == "table":
            sizes.append((elements(first_input(node)), 0))
        elif is_delegated(node):
            sizes.append(delegated_work(node, channels_last=is_channels_last(node)).sizes)
        else:
            call = first_input(node) if node.target is operator.getitem else node
            sizes.append(outside_work(call).sizes)
    (folder / "model.pte").write_bytes(program.content)
    (folder / "sizes.json").write_text(json.dumps(sizes))


def built_probe(probe: Probe, precision: NumberFormat, cases: Sequence[Case]) -> Path:
    """The folder with the probe's model.pte, and with sizes.json for its cases."""
    names = f"{probe.kernel} {precision} {probe.then} {[shape for _, shape in cases]}"
    key = combined_digest({"script": sha256_of(Path(__file__)), "probe": names})
    return cached_folder(f"calibration/{key}", partial(build_probe, probe, precision, cases))


def round_trips(count: int) -> Path:
    """A program that leaves the delegate and comes back, on tensors too small to matter."""

    def chain(x: Tensor) -> Tensor:
        for _ in range(count):
            x = x.abs().sign()
        return x

    probe = Probe(f"trips-{count}", "", (), [(chain, (4,))])
    return built_probe(probe, NumberFormat.FP32, probe.cases) / "model.pte"
