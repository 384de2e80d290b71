"""`deploykit targets probe` and `deploykit clean`: what is done with a device besides measuring."""

import re

from deploykit.devices.discovery import default_device, open_device
from deploykit.devices.facts import generic_target, probe
from deploykit.devices.store import Store
from deploykit.devices.turns import taking_turn
from deploykit.target import Match, Target


def probe_target(device: str | None = None) -> Target:
    """A target that describes the device; by default, the one attached phone."""
    with open_device(device or default_device()) as opened:
        facts = probe(opened)
    base = generic_target(opened.id, facts)
    literal = [re.sub(r"[*?[]", r"[\g<0>]", it) for it in (facts.model, *facts.socs)]
    return base.model_copy(
        update={
            "name": re.sub(r"\W+", "-", facts.model.lower()).strip("-"),
            "extends": base.name,
            "description": ", ".join(filter(None, (facts.model, *facts.socs[:1], facts.system))),
            "features": facts.features,
            "emulated_cpu": "max"
            if base.emulated_cpu and "i8mm" in facts.features
            else base.emulated_cpu,
            "match": Match(model=tuple(literal[:1]), soc=tuple(literal[1:])),
            "clusters": facts.clusters,
        }
    )


def clean_device(device: str | None = None) -> int:
    """Deletes the runners, models and inputs that deploykit stored there; returns their bytes."""
    with open_device(device or default_device()) as opened, taking_turn(opened) as turn:
        return Store(turn).clean()
