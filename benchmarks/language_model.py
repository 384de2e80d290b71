"""Compares exports of one language model in size, perplexity and the cost of a decoded token.

    python benchmarks/language_model.py MODEL TEXT.txt PROGRAM.pte...

Each program has the signature of ExecuTorch's text runner, which also answers one question with
it. A program with custom ops is not measured on ARM, as the published runtime lacks them there.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from language_quality import eager_log_probabilities, print_quality, windows
from transformers import AutoTokenizer
from transformers.utils import cached_file

from deploykit.backends.xnnpack.program import read_method
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.estimate import count_call
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.api import build_runner
from deploykit.devices.runner.protocol import Job

# isort: split
import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

CONTEXTS = (64, 512, 1024)
QUESTION = "What is the capital of France?"


def step(program, token: int, position: int) -> torch.Tensor:
    return program.forward([torch.tensor([[token]]), torch.tensor([position])])[0].flatten()


def window_logits(program, row: torch.Tensor) -> torch.Tensor:
    return torch.stack([step(program, int(token), place) for place, token in enumerate(row[:-1])])


def print_host_times(programs: dict) -> None:
    """The programs take turns, so that each meets the same noise."""
    for context in CONTEXTS:
        times = {path: [] for path in programs}
        for _ in range(30):
            for path, program in programs.items():
                start = time.process_time()
                step(program, 100, context - 1)
                times[path].append(1000 * (time.process_time() - start))
        print(f"ms of CPU on this computer at {context} tokens:")
        print(*(f"  {path} {median(each):.1f}" for path, each in times.items()), sep="\n")


def print_arm_costs(path: Path) -> None:
    emulator, bundle = Emulator(CORES["cortex-a76"], "arm64-v8a"), build_runner("arm64-v8a")
    for context in CONTEXTS:
        job = Job(program=path, inputs=[np.array([[100]]), np.array([context - 1])])
        counts = count_call(emulator, bundle, job)
        figures = (
            f"{counts.instructions / 1e6:.1f} M instructions, {counts.cycles / 1e6:.1f} M cycles"
        )
        print(f"  Cortex-A76 at {context} tokens: {figures}")


def answer(path: Path, name: str, tokenizer) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    pieces, config = [], GenerationConfig(max_new_tokens=24, temperature=0.0, echo=False)
    TextLLMRunner(str(path), cached_file(name, "tokenizer.json")).generate(
        prompt, config, token_callback=pieces.append
    )
    return "".join(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("programs", type=Path, nargs="+")
    parser.add_argument("--skip", action="append", default=[], choices=("quality", "arm", "host"))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    portable_lib._unsafe_reset_threadpool(1)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = windows(tokenizer, arguments.text)
    if "quality" not in arguments.skip:
        eager = eager_log_probabilities(arguments.model, rows)
    programs = {path: portable_lib._load_for_executorch(str(path)) for path in arguments.programs}
    for path, program in programs.items():
        print(f"{path}: {path.stat().st_size / 1e6:.2f} MB")
        if "quality" not in arguments.skip:
            print_quality((window_logits(program, row) for row in rows), rows, eager)
            print(f"  TextLLMRunner answers {answer(path, arguments.model, tokenizer)!r}")
        has_custom_ops = any(op.startswith("llama::") for op in read_method(path).operators)
        if not ("arm" in arguments.skip or has_custom_ops):
            print_arm_costs(path)
    if "host" not in arguments.skip:
        print_host_times(programs)


if __name__ == "__main__":
    main()
