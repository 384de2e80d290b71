"""Brings the content of a stored file from one format to the next, as it is read."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from deploykit.formats.artifact import MANIFEST, Artifact, stored_inputs
from deploykit.formats.case import model_name
from deploykit.formats.export_notes import NOT_RIGHT, TIMING_ONLY, ExportNotes
from deploykit.formats.manifest import Manifest
from deploykit.formats.workload import eager_tokens
from deploykit.support.documents import read_document
from deploykit.support.errors import BadInputError


def results_1_to_2(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """In format 2 a row says what shapes it ran on. The run's copy of the inputs has them."""
    # Validation comes next, and reports content that is not as format 1 has it.
    with suppress(LookupError, TypeError):
        for row in content["results"]:
            with suppress(BadInputError, KeyError, TypeError):
                folder = path.parent / "artifacts" / Path(row["artifact"]).name
                row["input_shapes"] = [array.shape for array in stored_inputs(folder)] or None
                row["dynamic"] = row["inputs"] == "user"  # This stands if there is no manifest.
                row["dynamic"] = read_document(folder / MANIFEST, Manifest, "").dynamic
    return content


def results_2_to_3(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """In format 3 a row has what export said, and its tokens are compared with the eager model's.

    Both come from the run's copy of the artifact.
    """
    with suppress(LookupError, TypeError, AttributeError):
        rows = [*content["results"], *content.get("unfinished", ())]
        folders = [path.parent / "artifacts" / Path(row.get("artifact") or "").name for row in rows]
        _rows_to_3(rows, folders)
    return content


def tradeoff_1_to_2(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Its rows change as a run's do. Each plan's artifact lies beside the file."""
    with suppress(LookupError, TypeError, AttributeError):
        folders = [path.parent / Path(point["name"]).name for point in content["points"]]
        _rows_to_3([point["row"] for point in content["points"]], folders)
    return content


def _rows_to_3(rows: Sequence[dict[str, Any]], folders: Sequence[Path]) -> None:
    artifacts = {folder: _kept_artifact(folder) for folder in set(folders)}
    floors: dict[tuple[str, str], float | None] = {}
    # A stock export is held to the floor of deploykit's export of its model, so it comes last.
    pairs = zip(rows, folders, strict=True)
    for row, folder in sorted(pairs, key=lambda pair: pair[0].get("role", "subject") != "subject"):
        artifact = artifacts[folder]
        if transcript := (row.get("generation") or {}).get("transcript"):
            transcript["agreeing"] = artifact and _agreement_with_eager(transcript, artifact)
        if artifact is None:
            continue
        role = row.get("role", "subject")
        model = (model_name(row["name"], role), row["target"])
        notes = ExportNotes.of(artifact.manifest, row.get("method", "forward"), floors.get(model))
        floors.setdefault(model, notes.min_sqnr_db)
        row["export"] = notes
        for check in row.get("budgets", ()) if notes.timing_only else ():
            if check["name"] == "min_sqnr_db" and check["passed"]:
                check |= {"value": None, "passed": None, "reason": TIMING_ONLY}
        if row["status"] == "ok" and role != "subject" and (why := notes.fault(row.get("sqnr_db"))):
            row |= {"status": "not_right", "error": NOT_RIGHT.format(why)}
        elif row["status"] == "ok" and notes.unjudged:
            row["status"] = "not_judged"


def _agreement_with_eager(transcript: dict[str, Any], artifact: Artifact) -> int | None:
    """Format 2 counted the steps in which the device chose the recorded token.

    That gives the agreement with the eager model if the device or that model always chose it.
    """
    with suppress(BadInputError):
        if workload := artifact.manifest.workload:
            eager = eager_tokens(workload, artifact.workload_arrays())
            by_eager = sum(workload.calls[call].token_id == token for call, token in eager.items())
            counts = (by_eager, int(transcript["agreeing"]))
            return min(counts) if len(eager) in counts else None
    return None


def _kept_artifact(folder: Path) -> Artifact | None:
    with suppress(BadInputError):
        return Artifact(folder, read_document(folder / MANIFEST, Manifest, ""))
    return None
