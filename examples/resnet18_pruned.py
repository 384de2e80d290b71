"""microsoft/resnet-18 with some of each convolution's filters zeroed, and the masks still attached.

    deploykit push-and-bench examples/resnet18_pruned.py --device virtual

It is not fine-tuned, so it shows what pruning does to the time and the size, and is no good
classifier. Needs the `examples` extra, and downloads the model on first use.
"""

import resnet18
from torch import Tensor, nn
from torch.nn.utils import prune

calibration = resnet18.calibration


def build(amount: float = 0.5) -> tuple[nn.Module, Tensor]:
    model, example = resnet18.build()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            prune.ln_structured(layer, "weight", amount, n=1, dim=0)
    return model, example
