"""Says where a model comes from, without importing the model."""

import re
from dataclasses import dataclass
from pathlib import Path

from deploykit.support.errors import BadInputError

_FORMS = "A model is file.py, file.py:function, package.module:function or a torch.export .pt2."
_CHECKPOINT_SUFFIXES = (
    ".pt",
    ".pth",
    ".bin",
    ".ckpt",
    ".safetensors",
    ".pkl",
    ".torchscript",
    ".jit",
)


@dataclass(frozen=True)
class ModelSource:
    """Either `path` or `module` is set."""

    path: Path | None
    module: str | None
    function: str = "build"

    @property
    def name(self) -> str:
        base = self.path.stem if self.path else str(self.module).rpartition(".")[2]
        return base if self.function == "build" else f"{base}.{self.function}"

    @property
    def is_saved_program(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".pt2"

    def __str__(self) -> str:
        return str(self.path or self.module)

    @classmethod
    def parse(cls, model: str | Path) -> "ModelSource":
        text = str(model)
        place, colon, function = text.rpartition(":")
        if not (colon and function.isidentifier()) or Path(text).exists():
            place, function = text, "build"
        elif not place.lower().endswith(".py") and re.fullmatch(r"\w+(\.\w+)*", place):
            return cls(None, place, function)
        path = Path(place)
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise BadInputError(f"{path} {problem}.", _FORMS)
        if path.suffix.lower() in _CHECKPOINT_SUFFIXES:
            raise BadInputError(
                f"{path} looks like a state dict or TorchScript; deploykit needs the model's code.",
                "Write a model.py whose build(checkpoint) makes the nn.Module, loads the weights "
                "(for TorchScript: torch.jit.load(checkpoint).state_dict()) and returns (module, "
                f"example_inputs). Then pass: model.py --model-arg checkpoint={path}",
            )
        if path.suffix.lower() not in (".py", ".pt2"):
            raise BadInputError(f"{path} is no model file.", _FORMS)
        return cls(path, None, function)
