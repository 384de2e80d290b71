"""How the farm scales: a large push to the virtual phone, and many slow devices at once.

python benchmarks/farm.py ARTIFACT
"""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import deploykit
from deploykit.bench.recorder import Recorder
from deploykit.bench.scheduler import Task, run_tasks
from deploykit.bench.subject import load_subject
from deploykit.devices.host import HostDevice
from deploykit.devices.pools.stations import Fleet, Station, assign
from deploykit.devices.probing.facts import probe
from deploykit.devices.store import Store
from deploykit.support.files import scratch_dir

PUSHED_MB, ROUND_TRIP_S = 300, 2.0


class SlowDevice(HostDevice):
    """This computer's shell and runner in a folder of its own, behind a slow link."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.id, self.root = folder.name, str(folder)

    def _stream(self, command: str, timeout: float) -> Iterator[bytes]:
        time.sleep(ROUND_TRIP_S)
        yield from super()._stream(command, timeout)


def many_devices(artifact: Path, count: int) -> None:
    options = deploykit.BenchOptions(threads=(1,), rounds=3, warmup=0, iterations=1)
    with scratch_dir() as folder:
        start = time.monotonic()
        routes = {f"slow-{it}": partial(SlowDevice, folder / f"slow-{it}") for it in range(count)}
        facts, target = probe(HostDevice()), deploykit.load_target("host")
        pool = Fleet("slow", [Station(name, connect, facts) for name, connect in routes.items()])
        recorder = Recorder(folder / "run", ())
        run_tasks([Task([load_subject(artifact)], target, options, pool) for _ in routes], recorder)
        rows, elapsed = recorder.finish().rows, time.monotonic() - start
    used = {row.device.id for row in rows if row.status == "ok"}
    passed = sum(row.status == "ok" for row in rows)
    print(f"{passed} of {count} task(s) passed, on {len(used)} device(s), in {elapsed:.1f} s")


def large_push() -> None:
    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    with scratch_dir() as folder, ExitStack() as stack:
        with (folder / "large").open("wb") as file:
            file.writelines(os.urandom(1_000_000) for _ in range(PUSHED_MB))
        ((station, _),) = assign(["virtual"], [], stack)
        device, before = stack.enter_context(station.connect()), peak_mb()
        Store(device).put({"large": folder / "large"}, "a large file")  # Checks its SHA-256.
    print(
        f"{PUSHED_MB} MB arrived intact; peak memory went from {before:.0f} to {peak_mb():.0f} MB"
    )


if __name__ == "__main__":
    large_push()
    deploykit.build_runner("host")
    for devices in (1, 50):
        many_devices(Path(sys.argv[1]), devices)
