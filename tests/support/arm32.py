"""The 32-bit runner under qemu-arm, and programs that use everything its engine has."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e import allow_exported_model_train_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import deploykit
from deploykit.backends.xnnpack.lowering import lower  # noqa: F401  Registers the quantized kernels.
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.devices.host import HostDevice
from deploykit.devices.runner.bundle import Bundle
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.loading import model_of
from tests.support.models import Function, randomized

aten = torch.ops.aten


@dataclass(frozen=True)
class _Emulated(Bundle):
    cpu: str

    def command(self, remote_folder, *arguments):
        command = super().command(remote_folder, *arguments)
        return command.replace(" && exec ", f" && exec qemu-arm -cpu {self.cpu} ", 1)


def arm32_runner(cpu="cortex-a7"):
    bundle = deploykit.build_runner("armeabi-v7a")
    return RemoteRunner(HostDevice(), _Emulated(bundle.folder, bundle.manifest, cpu))


class Plain(nn.Module):
    """Every op outside the delegate, with sizes and settings drawn from a seed."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.register_buffer("state", torch.randn(4))
        self.table = nn.Embedding(9, 5)
        self.group = randomized(nn.GroupNorm(2, 4))

    def forward(self, x, rows):
        pick = random.Random(self.seed).randint
        axis, step, mask = pick(0, 3), pick(2, 3), x > 0.3
        self.state.add_(x[0, :, 0, 0])
        grid = (0.02, pick(-9, 9), -128, 127, torch.int8)
        quantized = torch.ops.quantized_decomposed.quantize_per_tensor(x, *grid)
        pool = {"stride": pick(1, 3), "padding": pick(0, 1), "ceil_mode": bool(self.seed % 2)}
        return (
            self.state * 1,
            *(x.half().float(), (x * 9).long(), x.abs().log1p(), x.clone(), x.clamp(-0.2, 0.7)),
            *(x + x[:, :1], x - x[..., :1], aten.add.Scalar(x, 2), aten.mul.Scalar(rows, 3)),
            *(mask & (x >= 0.5), rows == 2, rows != 3, mask.logical_not(), x.abs() ** 1.5),
            *(torch.where(mask, x, -2.0), torch.full_like(x, 3), torch.full((2, 3), 1.5)),
            torch.arange(pick(-3, 0), pick(5, 9), step),
            *(quantized, torch.ops.quantized_decomposed.dequantize_per_tensor(quantized, *grid)),
            *(torch.cat([x, x * 2], axis), self.table(rows), x[:, :1].expand(3, -1, 4, -1, -1)),
            *(x.flip(axis, (axis + 1) % 4), x[:, :, rows, rows[0]], x.permute(2, 0, 3, 1)),
            *(x.repeat(2, 1, 1, step, 1), x.select(axis, -1), x[:, :, pick(-5, 1) : -1 : step]),
            *(*x.split([1, 3], 1), x[:, :1].squeeze(1), x.unsqueeze(-axis), x.view(-1, 4)),
            *(F.interpolate(x, scale_factor=1.7), F.interpolate(x, (pick(3, 20), pick(3, 20)))),
            *(F.adaptive_avg_pool2d(x, (3, 4)), F.instance_norm(x[:1]), x.softmax(axis)),
            *(mask.any(axis), x.mean((1, 3), True), x.sum(axis), x.view(-1, 4).t() @ x.view(-1, 4)),
            *(F.avg_pool2d(x, 3, **pool), F.avg_pool2d(x, (2, 3), **pool, count_include_pad=False)),
            *F.max_pool2d(x, 3, dilation=pick(1, 2), return_indices=True, **pool),
            *(self.group(x + 2), F.layer_norm(x, x.shape[2:], x[0, 0], x[0, 1])),
        )


class Cached(nn.Module):
    """What a decoder does around its layers: rows of caches and tables, and sums of positions."""

    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn(1, 2, 16, 3))
        self.register_buffer("nibbles", torch.randint(0, 256, (9, 4), dtype=torch.uint8))
        self.register_buffer("bytes", torch.randint(-128, 128, (9, 4), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(9, 2))

    def forward(self, x, position):
        length, start = x.shape[2], position[0].item()
        torch._check(start >= 0)
        torch._check(start <= 8)
        rows, other = torch.arange(length) + position, x.flip(2)
        state = aten.index_put_(self.state, [None, None, rows], x)
        sizes = (start + length, start - length, start * length, (start - 9) // length, -start)
        sizes += (start % length, torch.sym_max(start, length), torch.sym_min(start, length))
        tests = (start == length, start > length, start >= length, start < length, start <= length)
        quantized, float32 = torch.ops.quantized_decomposed, {"dtype": torch.float32}
        nibbles = (self.nibbles, self.scales, None, -8, 7, rows)
        whole = (self.bytes, self.scales, self.scales * 3, -128, 127, rows)
        return (
            *(state * 1, state.index_select(2, rows), aten.alias_copy(x)),
            x.index_put((position * 0, position * 0), x[0, 0, 0], True),
            *(x == other, x != other, x > other, x >= other, x < other, x <= other, x < 0, x <= 0),
            *(torch.full((1,), size) for size in (*sizes, *tests)),
            *(quantized.embedding_4bit(*nibbles), quantized.embedding_byte(*whole)),
            quantized.embedding_4bit.dtype(*nibbles, **float32),
            quantized.embedding_byte.dtype(*whole, **float32),
        )


class Delegated(nn.Module):
    """Every XNNPACK operator."""

    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed).randint
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(4, 6, (3, 2), pick(1, 2), (1, 0), pick(1, 2), groups=2),
                nn.Conv2d(4, 8, pick(2, 5), pick(1, 2), (0, 2), groups=4),
                nn.ConvTranspose2d(4, 3, 3, 2, pick(0, 1)),
                nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU6(), nn.PReLU(4)),
                *(nn.AvgPool2d((2, 3), count_include_pad=False), nn.MaxPool2d(3, 2, (1, 0))),
                nn.Upsample(scale_factor=2.0, mode="bilinear", align_corners=bool(seed % 2)),
                nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)),
            ]
        )

    def forward(self, x, y):
        size = y.abs() + 0.5
        unary = (torch.ceil, torch.exp, torch.floor, F.gelu, F.hardswish, F.leaky_relu, torch.neg)
        unary += (torch.sigmoid, torch.square, torch.tanh, F.hardtanh, torch.clone)
        unary += (torch.sin, torch.cos)
        return (
            *(layer(x) for layer in self.layers),
            *(function(y) for function in unary),
            *(size.log(), size.sqrt(), size.rsqrt(), y / size, y - size[:1], y * size[:, :1]),
            *(torch.maximum(y, size - 1), torch.minimum(y, size - 1), y.softmax(-1)),
            *(torch.cat([y, size, y, size, y][:count], count % 3) for count in (2, 3, 4, 5)),
            *(torch.bmm(y, size.permute(0, 2, 1)), F.pad(y, (1, 2, 0, 1), value=0.5), y[:, 1:3]),
        )


def lowered(module, inputs, *, delegate, dynamic_shapes=None, dim_order=False, in_place=False):
    edge = to_edge_transform_and_lower(
        torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic_shapes),
        partitioner=[XnnpackPartitioner()] if delegate else None,
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=not dim_order),
    )
    passes = [InitializedMutableBufferPass(["state"])]
    config = ExecutorchBackendConfig(passes=passes, run_reinplace_pass=in_place)
    return edge.to_executorch(config).buffer


def programs(seed):
    """Yields a name, a program and inputs for it."""
    torch.manual_seed(seed)
    pick = random.Random(seed).randint
    x, y = torch.randn(2, 4, pick(9, 12), pick(9, 12)), torch.randn(3, pick(4, 7), pick(4, 9))
    rows = torch.randint(0, 9, (2, 3))
    yield "plain", lowered(Plain(seed), (x, rows), delegate=False), (x, rows)
    yield "delegated", lowered(Delegated(seed), (x, y), delegate=True), (x, y)


def special_programs():
    torch.manual_seed(0)
    linear, x = nn.Linear(6, 4), torch.randn(1, 7, 6)
    varying = Function(lambda x: linear(x.double().clone().float().view(x.shape[1], 6)), linear)
    shapes = (({1: torch.export.Dim("length", min=2, max=16)},),)
    program = lowered(varying, (x,), delegate=True, dynamic_shapes=shapes, dim_order=True)
    yield "dynamic shapes", program, (torch.randn(1, 11, 6),)
    inputs = (torch.randn(1, 2, 4, 3), torch.tensor([2]))
    shapes = ({2: torch.export.Dim("length", min=2, max=6)}, None)
    program = lowered(Cached(), inputs, delegate=False, dynamic_shapes=shapes, in_place=True)
    yield "cached", program, (torch.randn(1, 2, 3, 3), torch.tensor([5]))
    yield from programs_of_4_bits()
    layers = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(144, 16)),
    )

    def gated(x):
        y = layers(x)
        return y + y.sigmoid() * y

    model = model_of("model", Function(gated, layers).eval(), (torch.randn(1, 3, 10, 10),))
    image = model.signature.example
    for precision in ("int8", "int8-dynamic"):
        yield precision, stock_program(model, NumberFormat(precision), [image]).content, image


def programs_of_4_bits():
    x, grouped = torch.randn(3, 64), nn.Linear(64, 10)
    settings = {"weight_dtype": torch.int4, "weight_granularity": PerGroup(32)}
    quantize_(grouped, Int8DynamicActivationIntxWeightConfig(**settings))
    yield "int8 by int4 in groups", lowered(grouped, (x,), delegate=True), (x,)
    config = get_symmetric_quantization_config(
        is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7
    )
    traced = torch.export.export(nn.Linear(64, 10), (x,)).module()
    observed = prepare_pt2e(traced, XNNPACKQuantizer().set_global(config))
    observed(x)
    by_channel = nn.Sequential(allow_exported_model_train_eval(convert_pt2e(observed)))
    yield "int8 by int4 in channels", lowered(by_channel, (x,), delegate=True), (x,)


def program_with_extreme_scales():
    """An int8 sum of which one part is a million times the other."""
    inputs = (torch.randn(8), 1e6 * torch.randn(8))
    model = model_of("model", Function(torch.add).eval(), inputs)
    return stock_program(model, NumberFormat.INT8, [inputs]).content, [it.numpy() for it in inputs]
