"""Runs the operator tests that ExecuTorch's wheel ships through export and the real runtime.

    python scripts/operator_suite.py [--list] [--resume] [--sample COUNT] [NAME...]

Each case is exported with the default options, as a user would, but without the cache. The written
file then runs on the test's inputs and on a shuffle of them, and this script compares the results
with the eager model's. NAME keeps the cases whose names contain it. The exit code is 1 if a case
is wrong or refused.
"""

import argparse
import importlib
import json
import logging
import pkgutil
import random
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, product, zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._export import utils as export_utils
from torch.utils._pytree import tree_leaves

from deploykit import DeploykitError, ExportOptions, load_target
from deploykit.backends.runtime import HostRuntime, RuntimeFailureError
from deploykit.exporting.exporter import Exporter
from deploykit.formats.artifact import Artifact
from deploykit.formats.backend import DEFAULT_BACKEND, backend_named
from deploykit.formats.config.options import DEFAULT_MIN_SQNR_DB
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.recipe import Recipe
from deploykit.frontend.loading import model_of
from deploykit.support.errors import summarize
from deploykit.support.files import cache_dir, scratch_dir

SUITE = "executorch.backends.test.suite.operators"
RIGHT, FELL_BACK, INVALID = "right", "fell back", "invalid in eager"
WRONG, REFUSED = "wrong", "refused"
# The suite asks no backend to pass these. A result without any finite value verifies nothing, and
# some of XNNPACK's kernels turn infinity into NaN.
NOT_FINITE = "refused for NaN or infinity"
# Most ops keep over 100 dB in fp32. GELU's tanh form may run as the erf form, which keeps 70.
FP32_FLOOR_DB = 60.0
_LIST_OPS = "_materialize_cpp_cia_ops"


@dataclass(frozen=True)
class Case:
    name: str
    module: torch.nn.Module
    inputs: tuple[Any, ...]


class Collector:
    """Stands in for the suite's test runner, and only notes what a test asks it to run."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self, test: str) -> None:
        self._test, self.cases = test, list[Case]()

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Any, **_: Any) -> None:
        name = f"{self._test}#{len(self.cases) + 1}"
        self.cases.append(Case(name, model.eval(), tuple(inputs)))


def cases_by_file() -> Iterator[list[Case]]:
    """This includes the tests that the suite itself skips, of NaN, infinity and in-place ops."""
    for file in pkgutil.iter_modules(importlib.import_module(SUITE).__path__):
        with mock.patch("unittest.skip", return_value=lambda function: function):
            names = vars(importlib.import_module(f"{SUITE}.{file.name}"))
        tests = {name: test for name, test in names.items() if name.startswith("test_")}
        yield [case for name in tests for case in _cases_of(f"{file.name}::{name}", tests[name])]


def _cases_of(name: str, test: Callable[..., None]) -> list[Case]:
    collector = Collector(name)
    marks = (mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize")
    parameters = dict(mark.args for mark in marks)
    for values in product(*parameters.values()):
        torch.manual_seed(0)
        test(collector, **dict(zip(parameters, values, strict=True)))
    return collector.cases


def in_seeded_order(files: Iterator[list[Case]]) -> list[Case]:
    """Takes a case from each file in turn, so that a sample covers all the files."""
    shuffled = (random.Random(0).sample(cases, len(cases)) for cases in files)
    return list(filter(None, chain.from_iterable(zip_longest(*shuffled))))


def outcome(case: Case, runtime: HostRuntime, folder: Path) -> tuple[str, str]:
    """Returns the verdict, and its reason."""
    torch.manual_seed(0)
    calls = [case.inputs, tuple(map(_shuffled, case.inputs))]
    try:
        with torch.no_grad():
            expected = [tree_leaves(case.module(*map(_copied, call))) for call in calls]
    except Exception as error:
        return INVALID, summarize(error)
    try:
        artifact = _exported(case, runtime, folder)
    except DeploykitError as error:
        tensors = filter(torch.is_tensor, (*case.inputs, *expected[0]))
        return REFUSED if all(it.isfinite().all() for it in tensors) else NOT_FINITE, error.message
    except Exception as error:
        return REFUSED, f"Export crashed with {summarize(error)}"
    is_exact = set(artifact.manifest.formats) <= {NumberFormat.FP32}
    floor_db = FP32_FLOOR_DB if is_exact else DEFAULT_MIN_SQNR_DB
    try:
        runtime.load(artifact.program)
        actual = [runtime.run(list(filter(torch.is_tensor, tree_leaves(it)))) for it in calls]
    except RuntimeFailureError as error:
        return WRONG, str(error)
    for want, got in zip_longest(chain(*expected), chain(*actual)):
        if difference := _difference(want, got, floor_db):
            return WRONG, difference
    fallback = next((it for it in artifact.manifest.warnings if "because otherwise" in it), None)
    return (FELL_BACK, fallback) if fallback else (RIGHT, " ".join(artifact.manifest.formats))


def _exported(case: Case, runtime: HostRuntime, folder: Path) -> Artifact:
    class OnSharedRuntime(Exporter):
        _runtime = runtime  # Starting a runtime takes longer than exporting one op.

    options = ExportOptions(cache=False)
    model = model_of("case", case.module, tuple(map(_copied, case.inputs)))
    with OnSharedRuntime(model, load_target(), options) as exporter:
        artifact = exporter.export(Recipe.of(options), folder)
        shutil.rmtree(exporter.candidate(Recipe.of(options)).folder)  # This is the cache's copy.
        return artifact


def _copied(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value


def _shuffled(value: Any) -> Any:
    """The same floats in other places are as valid for an op as the test's own."""
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return value
    return value.flatten()[torch.randperm(value.numel())].view(value.shape)


def _difference(expected: torch.Tensor | None, got: Any, floor_db: float) -> str | None:
    if expected is None or got is None:
        return "the number of outputs differs"
    want = expected.numpy()
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"{got.dtype} {got.shape} in place of {want.dtype} {want.shape}"
    rounds = np.isfinite(want) & expected.is_floating_point()
    if not np.array_equal(want[~rounds], got[~rounds], equal_nan=expected.is_floating_point()):
        return f"{got[~rounds].tolist()} in place of {want[~rounds].tolist()}"[:200]
    want, got = want[rounds].astype(float), got[rounds].astype(float)
    signal, noise = np.linalg.norm(want), np.linalg.norm(want - got)
    is_close = noise <= signal * 10 ** (-floor_db / 20)
    return None if is_close else f"an error of {noise:.3g} in a result of {signal:.3g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--list", action="store_true", help="only name the cases")
    parser.add_argument("--resume", action="store_true", help="keep the cases that were right")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="run so many cases")
    parser.add_argument("--results", type=Path, default=cache_dir() / "operators.jsonl")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    everything = in_seeded_order(cases_by_file())
    cases = [it for it in everything if any(name in it.name for name in given.names or [""])]
    cases = cases[: given.sample]
    if not cases:
        parser.error("no case has such a name; --list shows the names")
    if given.list:
        print(*sorted(case.name for case in cases), sep="\n")
        return 0
    verdicts = run(cases, given.results, resumes=given.resume)
    counts = (
        f"{verdicts[it]} {it}" for it in (RIGHT, FELL_BACK, INVALID, NOT_FINITE, REFUSED, WRONG)
    )
    print(f"{len(cases)} of {len(everything)} cases: {', '.join(counts)}")
    return int(verdicts[WRONG] + verdicts[REFUSED] > 0)


def run(cases: list[Case], results: Path, *, resumes: bool) -> Counter[str]:
    """Notes each verdict at once, so that an interrupted run can go on."""
    earlier = results.read_text().splitlines() if resumes and results.exists() else []
    verdicts = {name: verdict for name, verdict, _ in map(json.loads, earlier)}
    results.parent.mkdir(parents=True, exist_ok=True)
    with (
        HostRuntime(backend_named(DEFAULT_BACKEND)) as runtime,
        scratch_dir() as scratch,
        # torch lists all its ops again for each namespace, which takes most of a small export.
        mock.patch.object(export_utils, _LIST_OPS, cache(getattr(export_utils, _LIST_OPS))),
        results.open("a" if resumes else "w") as log,
    ):
        for case in (case for case in cases if verdicts.get(case.name) != RIGHT):
            verdicts[case.name], reason = outcome(case, runtime, scratch / "artifact")
            print(json.dumps([case.name, verdicts[case.name], reason]), file=log, flush=True)
            if verdicts[case.name] != RIGHT:
                print(f"{case.name}: {verdicts[case.name]}: {reason}", flush=True)
    return Counter(verdicts[case.name] for case in cases)


if __name__ == "__main__":
    sys.exit(main())
