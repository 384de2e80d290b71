"""A pool of DeviceFarmer STF's devices: find, lease, connect, keep alive and always release."""

import re
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote

from deploykit.devices.adb.direct import DirectDevice
from deploykit.devices.adb.keys import load_keys
from deploykit.devices.base import printable
from deploykit.devices.pools.pool import Leased, NoDeviceError
from deploykit.devices.pools.stf_api import StfApi, StfError
from deploykit.devices.probing.facts import name_mismatch, probe
from deploykit.formats.config.project import PoolConfig
from deploykit.formats.config.target import Target
from deploykit.support.errors import DeviceError, DeviceLostError
from deploykit.support.interrupts import Interrupt
from deploykit.support.progress import log, step

_POLL_S, _LONGEST_SILENCE_S = 2.0, 30.0
_NOT_OURS = (403, 404)


class StfPool:
    def __init__(self, name: str, config: PoolConfig, wait_s: float) -> None:
        self.name, self._lease_s, self._wait_s = name, config.lease_s, wait_s
        self.api = StfApi(name, config)
        self._keys = load_keys()
        self._key_registered = False
        self._held: set[str] = set()  # A task of this process is leasing or using these.
        self._misfits: dict[tuple[str, Target], str] = {}  # Mismatches that only a probe showed.
        self._lock = threading.Lock()

    @contextmanager
    def lease(
        self, target: Target, avoid: Collection[str], interrupt: Interrupt
    ) -> Iterator[Leased]:
        self._register_key(interrupt)
        deadline = time.monotonic() + self._wait_s
        with ExitStack() as holding:
            with step(f"Leasing a device for {target.name} from {self.name}"):
                while not (leased := self._take_any(target, avoid, interrupt, holding)):
                    if time.monotonic() > deadline:
                        raise NoDeviceError(
                            self.name,
                            f"every device for {target.name} stayed busy for {self._wait_s:g} s.",
                            "Raise --wait, or run it again with --resume.",
                        )
                    interrupt.sleep(_POLL_S)
            yield leased

    def _register_key(self, interrupt: Interrupt) -> None:
        """Uploads the adb key, or STF would wait two minutes for someone to accept it."""
        with self._lock:
            if not self._key_registered:
                key = self._keys[0].GetPublicKey()
                self.api.call(
                    "POST", "/user/adbPublicKeys", interrupt, publickey=key, title="deploykit"
                )
                self._key_registered = True

    def _take_any(
        self, target: Target, avoid: Collection[str], interrupt: Interrupt, holding: ExitStack
    ) -> Leased | None:
        for serial in self._free_serials(target, avoid, interrupt):
            with ExitStack() as trial:
                if not (self._reserve(serial, trial) and self._acquire(serial, interrupt, trial)):
                    continue
                device = self._connect(serial, interrupt, trial)
                facts = probe(device)
                if reason := facts.mismatch(target):
                    self._misfits[serial, target] = reason
                    continue
                holding.enter_context(trial.pop_all())
                return device, facts
        return None

    def _free_serials(
        self, target: Target, avoid: Collection[str], interrupt: Interrupt
    ) -> list[str]:
        listed = self.api.call("GET", "/devices", interrupt).get("devices")
        present = {
            str(device.get("serial")): device
            for device in (listed if isinstance(listed, list) else [])
            if isinstance(device, dict) and device.get("present")
        }
        reasons = {
            serial: self._misfits.get((serial, target)) or _mismatch(device, target)
            for serial, device in present.items()
        }
        fitting = [
            serial for serial in present if not (reasons[serial] or self._id(serial) in avoid)
        ]
        if not fitting:
            said = "; ".join(list(dict.fromkeys(filter(None, reasons.values())))[:3])
            raise NoDeviceError(
                self.name,
                f"none of {len(present)} devices fits target {target.name} ({printable(said)}).",
                "Connect one to the farm, or choose another target.",
            )
        return [serial for serial in fitting if _is_free(present[serial])]

    def _reserve(self, serial: str, stack: ExitStack) -> bool:
        with self._lock:
            if serial in self._held:
                return False
            self._held.add(serial)
        stack.callback(self._held.discard, serial)
        return True

    def _acquire(self, serial: str, interrupt: Interrupt, stack: ExitStack) -> bool:
        """Asks STF for a lease, and returns whether it was granted.

        A lease may be granted even if the reply is lost, so it is released unless STF refused it.
        """
        with ExitStack() as attempt:
            attempt.callback(self._release, _path(serial))
            milliseconds = int(self._lease_s * 1000)
            try:
                self.api.call(
                    "POST", "/user/devices", interrupt, serial=serial, timeout=milliseconds
                )
            except StfError as error:
                if error.status is None or error.status == 401:
                    raise
                if error.status in _NOT_OURS and not error.retried:
                    attempt.pop_all()  # Another job with the same token may have it.
                return False
            stack.enter_context(attempt.pop_all())
            return True

    def _connect(self, serial: str, interrupt: Interrupt, stack: ExitStack) -> DirectDevice:
        bridge = f"{_path(serial)}/remoteConnect"
        stack.callback(self._release, bridge)
        try:
            url = self.api.call("POST", bridge, interrupt).get("remoteConnectUrl")
        except StfError as error:  # Blame the device, so that another one is tried.
            raise DeviceError(self._id(serial), error.message, error.remedy) from error
        address = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", str(url))
        if address is None or int(address[2]) > 65535:
            raise DeviceError(
                self._id(serial), "STF gave no address.", "Check the farm's provider."
            )
        stack.enter_context(self._kept_alive(serial, bridge, interrupt))
        device = DirectDevice(address[1], int(address[2]), self._keys, identity=self._id(serial))
        device.interrupt, device.is_lent = interrupt, True
        stack.enter_context(device).connect()
        return device

    @contextmanager
    def _kept_alive(self, serial: str, bridge: str, interrupt: Interrupt) -> Iterator[None]:
        """Renews the lease in the background. Any message for a device resets its idle timer."""
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(min(self._lease_s / 3, _LONGEST_SILENCE_S)):
                try:
                    self.api.call("POST", bridge, Interrupt())
                except StfError as error:
                    if error.status in _NOT_OURS:
                        remedy = "Run it again with --resume."
                        interrupt.trigger(
                            DeviceLostError(self._id(serial), "the lease was lost.", remedy)
                        )
                        return

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    def _release(self, path: str) -> None:
        try:
            self.api.call("DELETE", path, Interrupt())
        except StfError as error:
            if error.status not in _NOT_OURS:
                log.warning("%s STF frees the device within %g s.", error.message, self._lease_s)

    def _id(self, serial: str) -> str:
        return f"{self.name}:{printable(serial)[:100]}"


def _path(serial: str) -> str:
    return f"/user/devices/{quote(serial, safe='')}"


def _is_free(listed: dict[str, Any]) -> bool:
    return bool(listed.get("ready")) and not (listed.get("using") or listed.get("owner"))


def _mismatch(listed: dict[str, Any], target: Target) -> str | None:
    """STF lists only the first ABI, and a 64-bit phone may run 32-bit code too."""
    abi = listed.get("abi")
    if abi and abi not in (target.abi, "arm64-v8a"):
        return f"target {target.name} needs {target.abi}, but the device runs {str(abi)[:20]}"
    model = str(listed.get("model") or "")[:100]
    return name_mismatch(target, _full_models(model, listed, target) if model else [], [])


def _full_models(model: str, listed: dict[str, Any], target: Target) -> list[str]:
    """What ro.product.model may be. STF strips the brand and the manufacturer from its front.

    It does not list the brand, so the first word of the target's own pattern stands in for that.
    The device's real name is checked once it is leased.
    """
    makers = ["", str(listed.get("manufacturer") or "")[:100]]
    words = [re.findall("[A-Za-z]+", glob)[:1] for glob in target.match.model]
    brands = [] if model[0].isalpha() else [word for first in words for word in first]
    return [prefix + model for prefix in (*makers, *brands)]
