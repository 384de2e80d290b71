"""The figures of generation as a table and as sentences, the same in every report."""

from collections.abc import Callable, Iterator, Sequence

from deploykit.formats.generation import DecodingStep, Generation
from deploykit.formats.results import Row
from deploykit.reports.wording.export_notes import printable
from deploykit.reports.wording.figures import MISSING, Column, count, digits, megabytes, title

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"'})


def generating(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.generation]


def generation_columns(rows: Sequence[Row]) -> list[Column]:
    """The columns for the generating rows of one device. Those that none has are left out."""
    speed: list[tuple[str, str, Callable[[float | None], str]]] = [
        ("first token ms", "first_token_ms", digits),
        ("prefill tokens/s", "prefill_tokens_per_s", digits),
        ("decode tokens/s", "decode_tokens_per_s", digits),
        ("real-time factor", "real_time_factor", _significant),
    ]
    if any(row.device.emulated for row in rows):
        speed = [
            ("instr. to first token", "first_token_instructions", count),
            ("instr. per prompt token", "instructions_per_prompt_token", count),
            ("instr. per new token", "instructions_per_token", count),
        ]
    figures = [
        ("prompt tokens", "prompt_tokens", count),
        ("new tokens", "tokens", count),
        *speed,
        ("context slowdown", "context_slowdown", lambda it: f"{it:.2f}x" if it else MISSING),
    ]
    return [
        ("threads", lambda row: str(row.threads)),
        *(
            (heading, _cell(name, show))
            for heading, name, show in figures
            if any(getattr(row.generation, name, None) for row in rows)
        ),
        ("peak MB", lambda row: megabytes(row.peak_memory_bytes)),
    ]


def describe_generation(rows: Sequence[Row]) -> list[str]:
    """The sentences hold generated text, so a report must not read them as markup."""
    several = len({row.threads for row in rows}) > 1
    lines = []
    for row in rows:
        if row.generation and row.role != "baseline":
            lines += [f"{title(row)} {line}" for line in _transcript(row.generation)]
            if len(row.generation.steps) > 1 and (steps := _steps(row.generation)):
                threads = f" on {row.threads} thread(s)" if several else ""
                lines.append(f"{title(row)}{threads}: a decoding step takes {steps}.")
            if row.generation.audio_s and row.device.emulated:
                lines.append(
                    f"{title(row)} processes {row.generation.audio_s:.3g} s of audio. Its "
                    "real-time factor needs a real device."
                )
    return list(dict.fromkeys(lines))


def _cell(name: str, show: Callable[[float | None], str]) -> Callable[[Row], str]:
    return lambda row: show(getattr(row.generation, name))


def _significant(value: float | None) -> str:
    return digits(value) if value is None or value >= 0.01 else f"{value:.6f}"


def _transcript(generation: Generation) -> Iterator[str]:
    if not (transcript := generation.transcript):
        return
    agreement = (
        f"It chose the eager model's token in {transcript.agreeing} of {transcript.checked} steps"
    )
    if transcript.agreeing is None:
        agreement = "Measure it again to learn how often it chooses the eager model's token"
    if unchecked := generation.tokens - transcript.checked:
        agreement += f"; drive() chose {unchecked} more in a way that cannot be checked"
    ending = "" if transcript.tokens == generation.tokens else ", and then another token"
    yield f"generated {_quoted(transcript.text)}{ending}. {agreement}."


def _quoted(text: str) -> str:
    return f'"{printable(text.translate(_ESCAPES))}"'


def _steps(generation: Generation) -> str:
    def cost(step: DecodingStep) -> str:
        return f"{digits(step.ms)} ms" if step.ms else f"{count(step.instructions)} instructions"

    def place(number: int, step: DecodingStep) -> str:
        if step.probe:
            return f"at a context of {step.context}"
        which = "at the end" if number else "at the start"
        return f"{which} (context {step.context})" if step.context else which

    steps = enumerate(generation.steps)
    known = [(number, step) for number, step in steps if step.ms or step.instructions]
    return ", ".join(f"{cost(step)} {place(number, step)}" for number, step in known)
