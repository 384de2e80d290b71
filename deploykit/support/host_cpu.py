"""The kind of CPU that this computer has."""

import platform

import numpy as np


def host_cpu_class() -> str:
    """Names the cost table that is nearest to this computer's CPU."""
    if _is_arm():
        return "cortex-a76"
    # NumPy's AVX512_ICL stands for the extensions of Ice Lake, which include int8 dot products.
    return "x86-64-vnni" if "AVX512_ICL" in _extensions() else "x86-64"


def host_has_arm_fp16() -> bool:
    """Whether this computer runs the fp16 kernels of a phone, as Apple's and Graviton's CPUs do."""
    return _is_arm() and "ASIMDHP" in _extensions()


def _is_arm() -> bool:
    return platform.machine() in ("aarch64", "arm64")


def _extensions() -> list[str]:
    """NumPy lists apart the extensions that it was built to rely on."""
    listed = np.show_config("dicts")["SIMD Extensions"]
    return [*listed.get("baseline", []), *listed.get("found", [])]
