"""The text on which language models are compared, and the figures that compare them."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

WINDOWS, WINDOW_TOKENS = 12, 256


def windows(tokenizer: PreTrainedTokenizerBase, text: Path) -> torch.Tensor:
    tokens = torch.tensor(tokenizer(text.read_text("utf-8-sig"), verbose=False).input_ids)
    starts = torch.linspace(0, len(tokens) - WINDOW_TOKENS, WINDOWS).long()
    return torch.stack([tokens[start : start + WINDOW_TOKENS] for start in starts])


def eager_log_probabilities(name: str, rows: torch.Tensor) -> torch.Tensor:
    """There is one row for each token but the last. This also prints their perplexity."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    eager = torch.stack([model(row[None]).logits[0, :-1].log_softmax(1) for row in rows])
    print(f"eager: perplexity {eager.gather(2, rows[:, 1:, None]).mean().neg().exp():.3f}")
    return eager


def print_quality(logits: Iterable[torch.Tensor], rows: torch.Tensor, eager: torch.Tensor) -> None:
    """`logits` has those of each window, for each token but the last."""
    losses, divergences, agreeing = [], [], []
    for window, row, expected in zip(logits, rows, eager, strict=True):
        found = window.log_softmax(1)
        losses.append(-found.gather(1, row[1:, None]).mean().item())
        divergences.append((expected.exp() * (expected - found)).sum(1).mean().item())
        agreeing.append((found.argmax(1) == expected.argmax(1)).float().mean().item())
    print(f"  perplexity {math.exp(np.mean(losses)):.3f}, KL divergence {np.mean(divergences):.4f}")
    print(f"  the eager model's first choice in {np.mean(agreeing):.1%} of steps", flush=True)
