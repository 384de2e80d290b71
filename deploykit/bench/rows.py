"""From a contestant's rounds to its row."""

from datetime import UTC, datetime
from statistics import median
from typing import Any

from deploykit.accuracy import worst_sqnr_db
from deploykit.bench import statistics
from deploykit.bench.caveats import caveats, worst_conditions
from deploykit.bench.rounds import Contestant
from deploykit.bench.subject import Subject
from deploykit.errors import DeviceError, DeviceTimeoutError, RunnerError
from deploykit.progress import log
from deploykit.results import DeviceInfo, EngineInfo, Row, Status


def failed_row(known: dict[str, Any], error: DeviceError) -> Row:
    log.debug("%s", error.detail or error.message)
    statuses = {RunnerError: Status.RUNNER_FAILED, DeviceTimeoutError: Status.TIMEOUT}
    return Row(**known, status=statuses.get(type(error), Status.DEVICE_FAILED), error=str(error))


def identity(subject: Subject, target: str, device: DeviceInfo) -> dict[str, Any]:
    return {
        "name": subject.name,
        "role": subject.role,
        "artifact_sha256": subject.sha256,
        "backend": subject.backend,
        "precision": subject.precision,
        "size_bytes": subject.program.stat().st_size,
        "inputs": subject.input_origin,
        "method": subject.method,
        "target": target,
        "device": device,
    }


def row_of(contestant: Contestant, target: str, device: DeviceInfo, pin: str | None) -> Row:
    """Not yet judged."""
    job, subject = contestant.job, contestant.subject
    known = identity(subject, target, device)
    known |= {"abi": contestant.runner.bundle.abi, "threads": job.threads}
    known |= {"pin": pin, "rate_hz": job.rate_hz}
    if contestant.error:
        return failed_row(known, contestant.error)
    rounds, paced = contestant.kept, job.rate_hz is not None
    calls = [call for it in rounds for call in it.iterations]
    around = [
        it for done in contestant.rounds if not done.discarded for it in (done.before, done.after)
    ]
    conditions = worst_conditions(around)
    outputs = contestant.rounds[0].measurement.arrays()
    return Row(
        **known,
        status=Status.OK,
        engine=EngineInfo(**rounds[0].engine.model_dump()),
        cores=rounds[0].cores or None,
        measured_at=datetime.fromtimestamp(int(contestant.rounds[0].start_s), UTC),
        rounds=len(rounds),
        iterations=len(calls),
        load_ms=median(it.load_ns for it in rounds) / statistics.NS_PER_MS,
        first_inference_ms=median(it.first_inference_ns for it in rounds) / statistics.NS_PER_MS,
        latency_ms=statistics.distribution_ms(rounds, "wall_ns"),
        cpu_ms=statistics.distribution_ms(rounds, "cpu_ns"),
        cpu_percent=statistics.cpu_percent(rounds, paced=paced),
        idle_cpu_ms=statistics.idle_cpu_ms(rounds) if paced else None,
        missed_deadlines=sum(it.late for it in calls) if paced else None,
        instructions=statistics.median_instructions(rounds),
        peak_memory_bytes=max(it.peak_memory_bytes or 0 for it in rounds) or None,
        sqnr_db=None if subject.references is None else worst_sqnr_db(subject.references, outputs),
        conditions=conditions,
        warnings=caveats(contestant, conditions, emulated=bool(device.emulated)),
    )
