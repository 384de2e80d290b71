"""How an artifact fared on export's test samples, as sentences for every report."""

from collections.abc import Sequence

from deploykit.formats.evidence import Evidence, OutputKind
from deploykit.formats.results import Row
from deploykit.reports.wording.export_notes import printable
from deploykit.support.grouping import group_by


def evidence_lines(evidence: Sequence[Evidence]) -> list[str]:
    """Returns a clause for each kind of output, about the output that is nearest to its floor."""
    kinds = group_by(evidence, lambda each: each.kind).values()
    return [printable(str(min(of_kind, key=_margin))) for of_kind in kinds]


def describe_evidence(rows: Sequence[Row]) -> list[str]:
    """Returns the evidence of each model in the rows once, as sentences. Baselines have none."""
    tested = (row for row in rows if row.role != "baseline")
    models = group_by(tested, lambda row: (row.whole_name, row.artifact_sha256))
    return [
        f"{name}, as export tested it: {line}."
        for (name, _), own in models.items()
        for line in evidence_lines([each for row in own for each in row.export.evidence])
    ]


def _margin(evidence: Evidence) -> float:
    """Returns the room that is left before the floor. It compares only within one kind."""
    if evidence.kind is OutputKind.LOGITS:
        return 1 - evidence.value / evidence.floor if evidence.floor else 0.0
    return evidence.value - evidence.floor
