"""Identifies weights by their values."""

import hashlib
from operator import attrgetter

import torch
from torch.fx import Node

_DIGEST = "deploykit_digest"


def weight_digest(node: Node) -> str:
    """Identifies a constant by its values, whichever graph holds it."""
    if _DIGEST not in node.meta:
        value = attrgetter(str(node.target))(node.graph.owning_module)
        digest = hashlib.sha256(f"{value.dtype}{value.shape};".encode())
        digest.update(value.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        node.meta[_DIGEST] = digest.hexdigest()
    return str(node.meta[_DIGEST])
