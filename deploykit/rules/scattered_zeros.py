"""DK215 Zeros that are scattered over the weights

What: A layer with many zero weights that form no whole channels, as unstructured or 2:4 pruning
leaves them. Only the check of a model sees this, not that of a written program.
Why: They gain no time and no size. XNNPACK has sparse kernels for 1x1 convolutions in float, but
uses them only under XNN_FLAG_HINT_SPARSE_INFERENCE, which ExecuTorch never sets.
Example:
    prune.l1_unstructured(conv, "weight", amount=0.8)
Remedy: Prune whole filters or attention heads, as with `prune.ln_structured(conv, "weight", 0.5,
n=1, dim=0)`, and fine-tune. `export` removes those (DK135).
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import Observation

_PRUNED_SHARE = 0.1  # Training leaves next to no exact zeros.


def inspect(survey: Survey) -> Iterator[Observation]:
    for layer in survey.layers:
        share = survey.scattered_zeros.get(layer.origin, 0.0) if layer.origin else 0.0
        if share >= _PRUNED_SHARE:
            message = f"{share:.0%} of the weights are scattered zeros, which gain nothing"
            yield Observation(message, layer.origin, layer.shapes, layer.cost, share * layer.cost)
