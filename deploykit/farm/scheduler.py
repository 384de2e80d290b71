"""Runs tasks side by side, each in a thread that waits for a device of its pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace

from deploykit.bench.measure import measure
from deploykit.bench.options import BenchOptions
from deploykit.bench.rows import failed_row, identity
from deploykit.bench.task import Entry, Outcome, Task
from deploykit.devices.host import HOST
from deploykit.errors import DeviceError
from deploykit.farm.pool import NoDeviceError, Pool
from deploykit.interrupts import Cancelled, Interrupt
from deploykit.progress import log
from deploykit.results import DeviceInfo, Status

_MOST_DEVICES = 3  # That one task is tried on.
_WORTH_A_RETRY = (Status.DEVICE_FAILED, Status.TIMEOUT)
OnOutcomes = Callable[[Entry, list[Outcome]], None]


@dataclass(frozen=True)
class Order:
    task: Task
    pool: Pool
    retries: bool


def run_orders(orders: Sequence[Order], options: BenchOptions, record: OnOutcomes) -> None:
    """On Ctrl-C or an error, waits until every thread has cleaned up and released its device."""
    # This computer is timed last, when it has nothing else to do.
    for on_host in (False, True):
        wave = [it for it in orders if (it.pool.name == HOST) == on_host]
        cancel = Interrupt()
        with ThreadPoolExecutor(max(1, len(wave))) as threads:
            try:
                futures = [threads.submit(_fulfil, it, options, record, cancel) for it in wave]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                cancel.trigger(Cancelled())


def _fulfil(order: Order, options: BenchOptions, record: OnOutcomes, cancel: Interrupt) -> None:
    failed: dict[Entry, list[Outcome]] = {}
    task, tried = order.task, list[str]()
    while task.entries and len(tried) < (_MOST_DEVICES if order.retries else 1):
        waiting, before = list(task.entries), len(tried)
        try:
            with (
                order.pool.lease(task.target, tried, Interrupt(cancel)) as (device, facts),
                closing(measure(device, facts, task, options)) as batches,
            ):
                tried.append(device.id)
                for entry, outcomes in batches:
                    waiting.remove(entry)
                    failed.pop(entry, None)
                    if order.retries and any(it.row.status in _WORTH_A_RETRY for it in outcomes):
                        failed[entry] = outcomes
                    else:
                        record(entry, outcomes)
        except DeviceError as error:
            exhausted = isinstance(error, NoDeviceError) or error.device == order.pool.name
            if len(tried) == before:
                tried.append(error.device)
            for entry in waiting:
                if not (exhausted and entry in failed):  # The device's own failure says more.
                    known = identity(entry.subject, task.target.name, DeviceInfo(id=tried[-1]))
                    failed[entry] = [Outcome(failed_row(known, error), entry.subject)]
            if exhausted:
                break
        task = replace(task, entries=list(failed))
        if failed and order.retries:
            errors = (it.row.error for outcomes in failed.values() for it in outcomes)
            log.warning(
                "%s Looking for another device.", next(filter(None, errors)).splitlines()[0]
            )
    for entry, outcomes in failed.items():
        record(entry, outcomes)
