"""What a workload that generates tokens, or that processes audio, comes to on a device."""

from deploykit.support.documents import Record


class DecodingStep(Record):
    context: int | None  # The tokens in its context. It is unknown without prompt_tokens().
    probe: bool = False  # Whether it was made only to be timed.
    ms: float | None = None
    instructions: int | None = None


class Transcript(Record):
    """The device replays the calls that export recorded, so each step is checked by itself."""

    text: str  # The tokens before the first step in which the device would choose another.
    tokens: int  # How many tokens `text` has.
    checked: int  # The steps in which drive() took the token with the largest output.
    # Those of them in which the device's largest output is the eager model's, on the same inputs.
    # It is None if release 0.2 made the run and did not store enough to work it out.
    agreeing: int | None


class Generation(Record):
    """An emulated device has only counts here, since its times are no phone's."""

    tokens: int = 0
    prompt_tokens: int | None = None
    audio_s: float | None = None
    first_token_ms: float | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    real_time_factor: float | None = None  # The workload's time over the length of its audio.
    first_token_instructions: int | None = None
    instructions_per_prompt_token: int | None = None
    instructions_per_token: int | None = None
    steps: tuple[DecodingStep, ...] = ()  # The first and the last one, and then the probes.
    context_slowdown: float | None = None  # The cost of the fullest of `steps` over the first's.
    transcript: Transcript | None = None
