"""A causal language model as one method, with the signature of ExecuTorch's text runner."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from deploykit.frontend.huggingface.attention import KeyValueCache, Step, attend
from deploykit.frontend.huggingface.logits import with_centred_logits
from deploykit.support.accuracy import sqnr_db
from deploykit.support.errors import BadInputError, summarize

_ATTENTION = "deploykit_cached"
_SAME_DB = 60.0
_TRIAL_CHUNK = 128  # The trial passes so many tokens in one call, which bounds its memory.


class Decoder(nn.Module):
    """The model keeps its own layers. Only its attention is replaced, by one that has a cache."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context = with_centred_logits(model), context
        self.caches = nn.ModuleList()
        # The trial fills the context, as a model may attend differently from some position on.
        tokens = torch.arange(1, context + 1)[None] % model.config.vocab_size
        with torch.no_grad():
            expected = _own_logits(model, tokens)
            try:
                self._make_caches(tokens[:, :2])
                for start, stop in pairwise([*range(0, context - 1, _TRIAL_CHUNK), context - 1]):
                    self(tokens[:, start:stop], torch.tensor([start]))
                found = self(tokens[:, -1:], torch.tensor([context - 1]))
            # These are how a layer rejects a tensor of a shape that it does not expect.
            except (RuntimeError, ValueError, IndexError) as error:
                raise _unsupported(model, summarize(error)) from error
            if (
                sqnr_db(*(each.numpy() - each.numpy().mean() for each in (expected, found)))
                < _SAME_DB
            ):
                raise _unsupported(model, f"its logits change within {context} tokens")
            for buffer in self.caches.buffers():
                buffer.zero_()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Takes [1, count] tokens and the position of the first. Returns the last one's logits."""
        step = Step.at(input_pos, tokens.shape[1], self.context)
        caches: Iterator[Any] = iter(self.caches)

        def attention(queries: Tensor, keys: Tensor, values: Tensor, **given: Any) -> Tensor:
            mask = step.mask(len(queries) // len(keys), given.get("sliding_window"))
            scaled = queries * (given.get("scaling") or queries.shape[2] ** -0.5)
            keys, values = next(caches).append(keys, values, step)
            return attend(scaled, keys, values, mask, given.get("softcap"))

        return self._logits(tokens, step.positions, attention)

    def _make_caches(self, tokens: Tensor) -> None:
        def attention(queries: Tensor, keys: Tensor, values: Tensor, **_: Any) -> Tensor:
            self.caches.append(
                KeyValueCache(len(keys), self.context, keys.shape[2], values.shape[2])
            )
            return attend(queries, keys.transpose(1, 2), values)

        self._logits(tokens, torch.arange(tokens.shape[1]), attention)

    def _logits(self, tokens: Tensor, places: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        # A mask with four axes is passed on as it is, so the model builds none of its own.
        unused_mask = torch.zeros(1, 1, 1, 1)
        with _attending_by(self.model, attention):
            logits: Tensor = self.model(
                input_ids=tokens,
                position_ids=places[None],
                attention_mask=unused_mask,
                use_cache=False,
                logits_to_keep=1,
            ).logits
        return logits[:, -1]


def _own_logits(model: Any, tokens: Tensor) -> Tensor:
    """The usual attention of transformers leaves out a cap on the scores, and "eager" has it."""
    is_capped = getattr(model.config, "attn_logit_softcapping", None)
    with _attention_named(model, "eager" if is_capped else model.config._attn_implementation):
        logits: Tensor = model(input_ids=tokens, use_cache=False, logits_to_keep=1).logits
    return logits[:, -1]


def _attending_by(model: Any, attention: Callable[..., Tensor]) -> AbstractContextManager[None]:
    def call(_: Any, queries: Tensor, keys: Tensor, values: Tensor, *__: Any, **given: Any) -> Any:
        heads = (tensor.squeeze(0) for tensor in (queries, keys, values))
        return attention(*heads, **given).unsqueeze(0), None

    AttentionInterface.register(_ATTENTION, call)
    return _attention_named(model, _ATTENTION)


@contextmanager
def _attention_named(model: Any, name: str) -> Iterator[None]:
    own, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = own


def _unsupported(model: Any, cause: str) -> BadInputError:
    return BadInputError(
        f"{type(model).__name__} does not work with a plain cache of keys and values: {cause}.",
        "If it attends to a window, pass a context that is no longer. Or write its methods and "
        "drive() yourself, as docs/whole-models.md shows.",
    )
