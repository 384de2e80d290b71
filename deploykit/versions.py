"""The releases that export is tested with. Others lower graphs differently, or not at all."""

from functools import cache
from importlib import metadata

from deploykit.errors import SetupError

SUPPORTED = {"torch": "2.13.0", "torchao": "0.18.0", "executorch": "1.5.1"}
RUNTIMES = {"xnnpack": "executorch", "qnnpack": "torch"}


def require_version(name: str) -> str:
    """The installed version, whose first two numbers must be the supported one's."""
    remedy = "Run: pip install " + " ".join(f"{it}=={wanted}" for it, wanted in SUPPORTED.items())
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise SetupError(
            f"{name} is not installed; without it, only artifacts can be measured.", remedy
        ) from None
    if found.split(".")[:2] != SUPPORTED[name].split(".")[:2]:
        raise SetupError(f"{name} {found} is installed; deploykit needs {SUPPORTED[name]}.", remedy)
    return found


def require_versions() -> dict[str, str]:
    return {name: require_version(name) for name in SUPPORTED}


@cache
def own_version() -> str:
    return metadata.version("deploykit")
