"""Tests a device and writes its recording."""

from contextlib import ExitStack
from pathlib import Path

from deploykit.bench.parts import open_part
from deploykit.devices.discovery import default_device
from deploykit.devices.pools.stations import named_stations
from deploykit.formats.artifact import Artifact, load_artifact
from deploykit.formats.config.target import load_target
from deploykit.support.errors import BadInputError
from deploykit.support.files import write_atomically
from deploykit.workflows.diagnosis import Diagnosis
from deploykit.workflows.selftest.examination import examine
from deploykit.workflows.selftest.judgement import judge
from deploykit.workflows.selftest.recording import require_recording_path


def self_test(device: str, output: Path | None, artifact: Path | None) -> Diagnosis:
    if output:
        require_recording_path(output)
    given = load_artifact(artifact) if artifact else None
    if given:
        _require_known_result(given)
    with ExitStack() as stack:
        (station,) = named_stations([device or default_device()], [load_target()], stack)
        if station.failure:
            raise station.failure
        recording = examine(stack.enter_context(station.connect()), given)
    diagnosis = judge(recording)
    if output:
        report = {check.name: f"{check.status}: {check.text}" for check in diagnosis.checks}
        reported = recording.model_copy(update={"report": report})
        write_atomically(output, reported.model_dump_json(indent=1, exclude_none=True) + "\n")
    return diagnosis


def _require_known_result(artifact: Artifact) -> None:
    """Without outputs, or without a floor for them, no device could fail the test."""
    remedy = "Pass a folder that `deploykit export` wrote for a model that returns something."
    if artifact.manifest.role == "stock":
        raise BadInputError(f"{artifact.folder} is a stock export, which has no floor.", remedy)
    if (part := open_part(artifact, None)) and not part.has_outputs:
        raise BadInputError(f"No method of {artifact.folder} returns anything.", remedy)
