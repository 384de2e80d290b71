"""How often export's forecast and its floor fail on inputs that it never saw.

    python benchmarks/claims.py MODEL.py... [--target NAME]

Each model gets 24 samples of seeded noise like its example, and is then run on 200 others. One with
calibration() and unseen_inputs() gets those instead. A model with state is left out, as one stream
gives no independent inputs, and so is one with named methods or with outputs that it selects.
"""

import argparse
import logging
import runpy
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from noise import noise

from deploykit import BadInputError, ExportOptions, Recipe, load_target, open_artifact
from deploykit.exporting.exporter import Exporter
from deploykit.formats.config.source import ModelSource
from deploykit.formats.evidence import OutputKind
from deploykit.frontend.loading import load_model
from deploykit.frontend.model import Model
from deploykit.support.accuracy import sqnr_db
from deploykit.verification.measures import direction_db, divergence

GIVEN_SEEDS, FRESH_SEEDS = range(1, 25), range(101, 301)


def rows(path: Path, target: str) -> list[tuple[str, int, float, float, float]]:
    """Returns a row of the table for each output."""
    model = load_model(ModelSource.parse(path), {})
    if not isinstance(model, Model):
        return []
    if unseen := runpy.run_path(str(path)).get("unseen_inputs"):
        fresh = [tuple(model.signature.flatten(sample)) for sample in unseen()]
    elif not all(each.is_floating_point() for each in model.signature.example):
        return []
    else:
        fresh = [noise(model, seed) for seed in FRESH_SEEDS]
        model = replace(model, calibration=lambda: [noise(model, seed) for seed in GIVEN_SEEDS])
    with Exporter(model, load_target(target), ExportOptions()) as exporter:
        artifact = exporter.candidate(Recipe())
    manifest, found = artifact.manifest, []
    if manifest.stateful or manifest.verification.selections:
        return found
    with open_artifact(artifact) as run:
        calls = [([each.numpy() for each in model(call)], run(*call)) for call in fresh]
    for index, claim in enumerate(manifest.verification.evidence):
        pairs = [(expected[index], actual[index]) for expected, actual in calls]
        name = f"{path.stem}, {claim.output}"
        if claim.kind is OutputKind.LOGITS:
            mean = np.mean([divergence(*pair).kl for pair in pairs])
            print(
                f"{name}: a mean KL of {mean:.2g} on {len(pairs)}, forecast below {claim.bound:.2g}"
            )
            continue
        measure = direction_db if claim.kind is OutputKind.EMBEDDING else sqnr_db
        reached = np.array([measure(*pair) for pair in pairs])
        claimed = min(claim.value, claim.floor) if claim.plans_rejected else claim.value
        shares = (float(np.mean(reached < limit)) for limit in (claimed, claim.floor))
        in_fp32 = manifest.layer_precisions.get("fp32", 0)
        found.append((f"{name}, {in_fp32:.0%} fp32", len(pairs), 1 / (claim.samples + 1), *shares))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="arm64-dotprod")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        "| output | inputs | forecast | below the figure | below the floor |\n" + "|---" * 5 + "|"
    )
    table = []
    for path in arguments.models:
        try:
            table += (found := rows(path, arguments.target))
        except BadInputError:  # Some test models are there to be refused.
            continue
        for name, count, *own in found:
            print(f"| {name} | {count} | {' | '.join(f'{it:.1%}' for it in own)} |", flush=True)
    counts, means = [row[1] for row in table], np.mean([row[2:] for row in table], 0)
    print(f"| mean of {len(table)} | {sum(counts)} | {' | '.join(f'{it:.1%}' for it in means)} |")


if __name__ == "__main__":
    main()
