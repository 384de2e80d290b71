"""sentence-transformers/all-MiniLM-L6-v2, from token ids to a sentence embedding.

Needs the `examples` extra, and downloads the model from Hugging Face on first use.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 32

CALIBRATION_SENTENCES = (
    "The train to the coast leaves from platform nine at half past six.",
    "Is there a pharmacy open near here?",
    "She folded the letter twice and slid it under the door.",
    "Interest rates rose for the third quarter in a row, and bond prices fell.",
    "Turn off the kitchen lights.",
    "Mitochondria supply most of the chemical energy that a cell uses.",
    "My battery drains overnight since the last update!",
    "He scored in the 89th minute to level the match at 2-2.",
    "Whisk three eggs with a pinch of salt, then fold in the flour.",
    "Thanks, that works.",
    "The committee postponed its vote until the auditors had finished their report on the merger.",
    "How do I reset a forgotten password?",
    "Heavy snow closed two mountain passes on Tuesday.",
    "The violin enters alone, and the orchestra answers in a minor key.",
    "A null pointer was dereferenced in the network driver.",
    "We walked along the river until the streetlights came on.",
)
EVALUATION_SENTENCES = (
    "Book a table for four at seven tonight.",
    "Glaciers carve valleys into the shape of a U.",
    "The defendant's lawyer asked for the charges to be dropped.",
    "lol no idea",
    "Why does my laptop fan get so loud when I open a spreadsheet with many formulas?",
    "Plant the bulbs in autumn, about ten centimetres deep.",
    "The museum's new wing opens in March 2031.",
    "I miss the smell of my grandmother's bread.",
)


class SentenceEncoder(nn.Module):
    """The mean of the token embeddings, with unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return nn.functional.normalize((tokens * attention_mask.unsqueeze(-1)).sum(1), dim=-1)


@cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(NAME)


def tokenize(sentence: str) -> tuple[Tensor, Tensor]:
    encoded = _tokenizer()(
        sentence, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
    )
    return encoded["input_ids"], encoded["attention_mask"]


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    return SentenceEncoder().eval(), tokenize("A phone runs this model without a network.")


def calibration() -> Iterator[tuple[Tensor, ...]]:
    return map(tokenize, CALIBRATION_SENTENCES)


def evaluate(run: Callable[..., Tensor]) -> float:
    """The lowest cosine to the original model, on sentences that calibration never saw."""
    original = SentenceEncoder().eval()
    with torch.no_grad():
        return min(
            float((run(*it) * original(*it)).sum()) for it in map(tokenize, EVALUATION_SENTENCES)
        )
