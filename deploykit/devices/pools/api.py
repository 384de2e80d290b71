"""Opens a pool by its name."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from deploykit.devices.adb.server import AdbServer, ServerDevice
from deploykit.devices.pools.pool import Pool
from deploykit.devices.pools.stations import Fleet, named_stations, probed_stations
from deploykit.devices.pools.stf import StfPool
from deploykit.devices.virtual.machine import VIRTUAL
from deploykit.formats.config.project import PoolConfig
from deploykit.formats.config.target import Target
from deploykit.support.errors import BadInputError

_BUILT_IN = {kind: PoolConfig.model_validate({"kind": kind}) for kind in ("adb", "virtual", "stf")}


def open_pool(
    name: str,
    defined: Mapping[str, PoolConfig],
    targets: Sequence[Target],
    wait_s: float,
    stack: ExitStack,
) -> Pool:
    known = _BUILT_IN | {key.lower(): config for key, config in defined.items()}
    if (config := known.get(name.lower())) is None:
        raise BadInputError(
            f"There is no pool {name!r}.",
            f"Use one of {', '.join(known)}, or define it in the project file.",
        )
    if config.kind == "stf":
        pool = StfPool(name, config, wait_s)
        stack.callback(pool.api.close)
        return pool
    if config.kind == "adb":
        server = AdbServer.at(config.server) if config.server else AdbServer.from_environment()
        routes = {
            serial: partial(ServerDevice, server, serial) for serial in server.states(start=True)
        }
        return Fleet(name, probed_stations(routes))
    return Fleet(name, named_stations(config.devices or [VIRTUAL], targets, stack))
