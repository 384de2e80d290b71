"""`deploykit targets probe` and `deploykit clean`: what is done with a device besides measuring."""

import re
from dataclasses import replace

from deploykit.devices.base import Device
from deploykit.devices.changes import restore_settings
from deploykit.devices.discovery import default_device, open_device
from deploykit.devices.host import HOST
from deploykit.devices.probing.cpuinfo import trapping_cores
from deploykit.devices.probing.facts import Facts, ask_awake, generic_target, parse_facts, probe
from deploykit.devices.runner.api import build_runner
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.devices.store import Store
from deploykit.devices.turns import taking_turn
from deploykit.formats.config.target import I8MM_CPU, Match, Target
from deploykit.support.errors import DeviceError, SetupError
from deploykit.support.progress import log


def probe_target(device: str | None = None) -> Target:
    """A target that describes the device; by default, the one attached phone."""
    with open_device(device or default_device()) as opened:
        facts = probe(opened)
        generic_target(opened.id, facts)  # This refuses a device for which there is no runner.
        if opened.id != HOST and (facts.parked or facts.features):
            facts = _examined(opened, facts)
    if not facts.clusters and opened.id != HOST:
        log.warning("%s does not show all its clusters, so the target lists none.", opened.id)
    return describing_target(opened.id, facts)


def _examined(device: Device, facts: Facts) -> Facts:
    """Wakes parked cores to read them, and drops a feature whose instructions trap on any core."""
    try:
        with taking_turn(device) as turn:
            restore_settings(turn)
            facts = parse_facts(ask_awake(turn), is_host=False)
            if not facts.features:
                return facts
            bundle = build_runner(generic_target(device.id, facts).abi)
            executed = RemoteRunner(turn, bundle).executed_features()
    except (DeviceError, SetupError) as error:
        log.warning("The features were read, but not confirmed by running them. %s", error)
        return facts
    trapping = trapping_cores(facts.features, executed)
    for feature, cores in trapping.items():
        log.warning("%s lists %s, but it traps on cores %s.", device.id, feature, cores)
    return replace(facts, features=tuple(name for name in facts.features if name not in trapping))


def describing_target(device: str, facts: Facts) -> Target:
    base = generic_target(device, facts)
    literal = [re.sub(r"[*?[]", r"[\g<0>]", it) for it in (facts.model, *facts.socs)]
    return base.model_copy(
        update={
            "name": re.sub(r"\W+", "-", facts.model.lower()).strip("-"),
            "extends": base.name,
            "description": ", ".join(filter(None, (facts.model, *facts.socs[:1], facts.system))),
            "features": facts.features,
            "emulated_cpu": I8MM_CPU
            if base.emulated_cpu and "i8mm" in facts.features
            else base.emulated_cpu,
            "match": Match(model=tuple(literal[:1]), soc=tuple(literal[1:])),
            "clusters": facts.clusters,
        }
    )


def clean_device(device: str | None = None) -> int:
    """Deletes the runners, models and inputs that deploykit stored there; returns their bytes."""
    with open_device(device or default_device()) as opened, taking_turn(opened) as turn:
        restore_settings(turn)
        return Store(turn).clean()
