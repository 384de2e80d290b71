"""An export to the host is planned with the costs of that kind of x86 CPU."""

import platform

import numpy as np
import pytest

import deploykit
from deploykit.backends.xnnpack.kernels.kernel_costs import KernelCosts, product_work
from deploykit.formats.number_format import NumberFormat


@pytest.mark.parametrize(
    ("extensions", "int8_halves_the_cost"),
    [
        ({"baseline": ["X86_V2"], "found": ["X86_V3", "X86_V4", "AVX512_ICL"]}, True),
        ({"baseline": ["X86_V2"], "found": ["X86_V3"], "not found": ["AVX512_ICL"]}, False),
        ({"baseline": ["X86_V2"], "not found": ["X86_V3", "AVX512_ICL"]}, False),
    ],
)
def test_int8_is_much_cheaper_only_with_vnni(monkeypatch, extensions, int8_halves_the_cost):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": extensions})
    costs, work = KernelCosts.of(deploykit.load_target("host")), product_work(784, 256, 256)
    assert (costs.cost(work, NumberFormat.INT8) < costs.cost(work) / 2) == int8_halves_the_cost
