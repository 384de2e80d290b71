"""DistilBERT for the sentiment of a text of 2 to 128 tokens, without padding.

Nothing here says what its output means: deploykit knows that of Hugging Face's classifiers.
Needs the `examples` extra, and downloads the model from Hugging Face on first use.
"""

from typing import Any

from torch import Tensor, nn
from torch.export import Dim
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TOKENIZER = AutoTokenizer.from_pretrained(NAME)

SENTENCES = (
    "The battery lasts two days, and the screen is bright enough for the beach.",
    "It crashed twice before I had even signed in.",
    "The charger gets a little warm, which is normal.",
    "A warm, funny film that I would gladly watch again.",
    "The soup was cold and the waiter forgot our drinks.",
    "The parcel arrived on Tuesday.",  # The model is undecided about this one.
    "I expected more for the price, but it does the job.",
    "Best purchase of the year!",
    "The plot drags for an hour, and the ending explains nothing.",
    "Our room was small, clean and quiet, and the staff could not have been kinder.",
    "The meeting has been moved to the second floor.",
    "Never again.",
    "The new update makes the camera much faster.",
    "I waited forty minutes on the phone, and then they hung up on me.",
    "She plays the part with wit and real tenderness.",
    "The manual is long, and most of it is about other models.",
    "It looks good on the shelf, although the buttons feel cheap.",
    "We had a lovely walk along the river in spite of the rain.",
    "The sound keeps cutting out whenever I turn my head.",
    "There are three sizes and two colours.",
    "This book changed how I think about cooking.",
    "The seats were broken, the train was late, and nobody told us why.",
    "Not bad at all.",
    "My children loved every minute of the show.",
)


def tokenize(sentence: str) -> tuple[Tensor, Tensor]:
    encoded = _TOKENIZER(sentence, max_length=128, truncation=True, return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    model = AutoModelForSequenceClassification.from_pretrained(NAME)
    return model.eval(), tokenize("A phone runs this model without a network.")


def dynamic_shapes() -> tuple[dict[int, Any], ...]:
    length = Dim("length", min=2, max=128)
    return {1: length}, {1: length}


def calibration() -> list[tuple[Tensor, ...]]:
    return list(map(tokenize, SENTENCES))
