"""Whisper as two methods: encode fills a cache from a recording, and decode reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from deploykit.formats.config.options import ExportOptions
from deploykit.frontend.data.spread import spread_part
from deploykit.frontend.huggingface.attention import KeyValueCache, Step, attend
from deploykit.frontend.huggingface.logits import with_centred_logits
from deploykit.frontend.methods import Method, Probe, WholeModel
from deploykit.support.errors import BadInputError
from deploykit.support.tensors import Array

_SOUND_SUFFIXES = (
    ".3ga", ".3gp", ".3gpp", ".aac", ".aif", ".aiff", ".amr", ".awb", ".caf", ".flac", ".m4a",
    ".mov", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".wav", ".webm",
)  # fmt: skip
_MOST_PIECES = 8  # Of one long recording. Each costs a whole transcription.
_PROMPT_TOKENS = 8  # One call of decode takes up to this many.
# The SQNR is for the cache that encode fills, of which most stands for the padding's silence.
_FLOORS = ExportOptions(min_sqnr=20.0, max_kl=0.01, check_slices=False)


def whisper(model: Any, processor: Any = None, *, language: str = "en") -> WholeModel:
    """Takes the name or folder of a model, or a loaded one with its processor.

    A sample is the path of a recording, or its mono waveform at 16 kHz.
    """
    import transformers

    if isinstance(model, str | Path):
        processor = processor or transformers.WhisperProcessor.from_pretrained(model)
        kind = transformers.WhisperForConditionalGeneration
        model = kind.from_pretrained(model, dtype=torch.float32)
    if processor is None:
        raise BadInputError(
            "whisper() has a model but no processor.",
            "Pass the WhisperProcessor as its second argument.",
        )
    model, context = model.float().eval(), model.config.max_target_positions
    speech = _Speech(processor, model.generation_config, _prompt(model, language), context)
    one_token, silence = torch.tensor([speech.prompt[:1]]), np.zeros(1, np.float32)
    shapes = ({1: Dim("tokens", min=1, max=_PROMPT_TOKENS)}, None)
    return WholeModel(
        CachedWhisper(model).eval(),
        {
            "encode": Method((speech.features(silence),)),
            "decode": Method((one_token, torch.tensor([0])), shapes),
        },
        drive=speech.transcribe,
        preprocess=speech.read,
        audio_seconds=lambda sample: len(speech.waveform(sample)) / speech.rate,
        probes=[Probe("decode", (one_token, torch.tensor([context - 1])), context)],
        output_kinds={"decode": "logits"},
        defaults=_FLOORS,
    )


class CachedWhisper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config, self.head = model.config, with_centred_logits(model).proj_out
        self.encoder, self.decoder = model.model.encoder, model.model.decoder
        self._heads, self._context = config.decoder_attention_heads, config.max_target_positions
        width = config.d_model // self._heads
        self.heard, self.written = (
            nn.ModuleList(
                KeyValueCache(self._heads, length, width, width) for _ in self.decoder.layers
            )
            for length in (config.max_source_positions, self._context)
        )

    def encode(self, features: Tensor) -> None:
        """Takes the log-mel features of 30 seconds."""
        hidden = self.encoder(features).last_hidden_state[0]
        for layer, cache in zip(self.decoder.layers, self.heard, strict=True):
            cache.fill(*self._keys_and_values(layer.encoder_attn, hidden))  # type: ignore[operator]

    def decode(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Takes [1, count] tokens and the position of the first. Returns the last one's logits."""
        step, decoder = Step.at(input_pos, tokens.shape[1], self._context), self.decoder
        places = nn.functional.embedding(step.positions, decoder.embed_positions.weight)
        hidden = decoder.embed_tokens(tokens.view(-1)) + places
        caches: Any = zip(self.written, self.heard, strict=True)
        for layer, (written, heard) in zip(decoder.layers, caches, strict=True):
            normed = layer.self_attn_layer_norm(hidden)
            cached = written.append(*self._keys_and_values(layer.self_attn, normed), step)
            hidden = hidden + self._attend(layer.self_attn, normed, *cached, step.mask(1))
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden = hidden + self._attend(layer.encoder_attn, normed, heard.keys, heard.values)
            hidden = hidden + layer.fc2(
                layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden)))
            )
        logits: Tensor = self.head(decoder.layer_norm(hidden)[-1:])
        return logits

    def _attend(self, attention: Any, hidden: Tensor, *cached: Any) -> Any:
        queries = self._by_head(attention.q_proj(hidden) * attention.scaling)
        return attention.out_proj(attend(queries, *cached).reshape(-1, hidden.shape[1]))

    def _keys_and_values(self, attention: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self._by_head(attention.k_proj(hidden)), self._by_head(attention.v_proj(hidden))

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.view(-1, self._heads, rows.shape[1] // self._heads).transpose(0, 1)


@dataclass(frozen=True)
class _Speech:
    processor: Any
    settings: Any  # The model's generation_config.
    prompt: list[int]
    context: int

    @property
    def rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    def transcribe(self, app: Any, sample: Any) -> Iterator[tuple[int, str]]:
        """Decodes greedily and without timestamps, for up to half the context, as Whisper does."""
        app.encode(self.features(self.waveform(sample)))
        tokens, position, settings = self.prompt, 0, self.settings
        while position < self.context // 2:
            logits = app.decode(torch.tensor([tokens]), torch.tensor([position]))[0].clone()
            banned = [*(settings.suppress_tokens or ())]
            banned += (settings.begin_suppress_tokens or ()) if not position else ()
            logits[banned] = logits[settings.no_timestamps_token_id :] = -torch.inf
            tokens, position = [int(logits.argmax())], position + len(tokens)
            yield tokens[0], self.processor.tokenizer.decode(tokens, skip_special_tokens=True)
            if tokens[0] == settings.eos_token_id:
                return

    def read(self, path: Path) -> Iterator[Array]:
        """A long recording gives pieces of 30 seconds from all over it, but no short last one."""
        if path.suffix.lower() in _SOUND_SUFFIXES:
            half = self.processor.feature_extractor.n_samples // 2
            pieces = enumerate(self._pieces(path))
            kept = (piece for number, piece in pieces if not number or len(piece) >= half)
            yield from spread_part(kept, _MOST_PIECES)

    def waveform(self, sample: Any) -> Array:
        """The model hears only the first 30 seconds."""
        if isinstance(sample, str | Path):
            sample = next(self._pieces(Path(sample)), [])
        waveform = np.asarray(sample)
        if waveform.ndim != 1 or not waveform.size or waveform.dtype.kind != "f":
            raise ValueError("a recording is empty, or is no mono waveform of floats")
        return waveform[: self.processor.feature_extractor.n_samples].astype(np.float32)

    def features(self, waveform: Array) -> Tensor:
        extract = self.processor.feature_extractor
        return torch.from_numpy(extract(waveform, sampling_rate=self.rate).input_features)

    def _pieces(self, path: Path) -> Iterator[Array]:
        from deploykit.frontend.data.sounds import sound_pieces  # It needs the huggingface extra.

        return sound_pieces(path, self.rate, self.processor.feature_extractor.n_samples)


def _prompt(model: Any, language: str) -> list[int]:
    settings = model.generation_config
    languages = getattr(settings, "lang_to_id", None) or {}
    if not (languages and getattr(settings, "is_multilingual", True)):
        return [settings.decoder_start_token_id, settings.no_timestamps_token_id]
    if f"<|{language}|>" not in languages:
        known = ", ".join(sorted(name.strip("<|>") for name in languages))
        raise BadInputError(f"Whisper has no language {language!r}.", f"Use one of {known}.")
    task = (languages[f"<|{language}|>"], settings.task_to_id["transcribe"])
    return [settings.decoder_start_token_id, *task, settings.no_timestamps_token_id]
