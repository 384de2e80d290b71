"""Runs an ARM Linux program under user-mode QEMU, as if on a given core."""

import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deploykit.devices.base import Completed
from deploykit.devices.emulator.cores import Core
from deploykit.devices.emulator.trace import Trace
from deploykit.devices.host import HostDevice
from deploykit.formats.config.target import Abi
from deploykit.support.errors import SetupError
from deploykit.support.files import cached_folder, folder_digest, scratch_dir
from deploykit.support.interrupts import Interrupt
from deploykit.support.tools import find_tool, run_tool

PLUGIN_SOURCE = Path(__file__).with_name("plugin")


@dataclass(frozen=True)
class Emulator:
    core: Core
    abi: Abi = "arm64-v8a"
    timeout_s: float = 4 * 3600
    interrupt: Interrupt = field(default_factory=Interrupt, compare=False, repr=False)

    @property
    def name(self) -> str:
        return f"an emulated {self.core.name}"

    def run(
        self,
        command: Sequence[str | Path],
        *,
        folder: Path | None = None,
        environment: Mapping[str, str] = {},
        options: Sequence[str] = (),
    ) -> Completed:
        """QEMU does not look for a program's loader, so `command` starts with that."""
        host = HostDevice()
        host.id, host.interrupt = self.name, self.interrupt
        variables = (f"{name}={value}" for name, value in environment.items())
        with scratch_dir() as scratch:
            self._describe_machine(scratch / "root")
            qemu = (self.qemu(), "-cpu", self._cpu(), "-L", scratch / "root", *options)
            words = shlex.join(map(str, ("env", "-i", *variables, *qemu, *command)))
            # Without the limit, QEMU would leave a core file behind when the program crashes.
            script = f"ulimit -c 0; cd {shlex.quote(str(folder or Path.cwd()))} && exec {words}"
            return host.shell(script, timeout=self.timeout_s, check=False)

    def trace(
        self,
        command: Sequence[str | Path],
        *,
        folder: Path | None = None,
        environment: Mapping[str, str] = {},
    ) -> tuple[Completed, Trace]:
        """Runs it with a monotonic clock that counts the estimated cycles of its first thread."""
        plugin = self._plugin()
        with scratch_dir() as scratch:
            (scratch / "core").write_text(self.core.plugin_settings())
            (scratch / "log").touch()
            # In QEMU's options, two commas stand for one.
            paths = (str(path).replace(",", ",,") for path in (plugin, scratch))
            options = ["-plugin", "file={},folder={}".format(*paths)]
            done = self.run(command, folder=folder, environment=environment, options=options)
            return done, Trace(scratch / "log")

    def qemu(self) -> str:
        name = "qemu-arm" if self.abi == "armeabi-v7a" else "qemu-aarch64"
        return find_tool(name, "sudo apt install qemu-user")

    def _cpu(self) -> str:
        if self.abi != "armeabi-v7a":
            return self.core.qemu_cpu
        # qemu-arm has no ARMv8 cores. XNNPACK learns from the core's name what it may use.
        return "cortex-a7" if self.core.is_32_bit else "max"

    def _describe_machine(self, root: Path) -> None:
        """QEMU looks for each file under this root first, so the program sees one ARM core."""
        cpus = root / "sys/devices/system/cpu"
        files = {root / "proc/cpuinfo": self.core.cpuinfo()}
        files |= {cpus / name: "0\n" for name in ("possible", "present", "online", "kernel_max")}
        for name in ("core_siblings_list", "thread_siblings_list", "cluster_cpus_list"):
            files[cpus / "cpu0/topology" / name] = "0\n"
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def _plugin(self) -> Path:
        usage = subprocess.run([self.qemu(), "-h"], capture_output=True, text=True, check=False)
        if "-plugin" not in usage.stdout:
            raise SetupError(
                f"{self.qemu()} was built without plugins, so it cannot count cycles.",
                "Put one that has them on PATH, such as Debian 12's.",
            )
        about = run_tool(self.qemu(), "--version", failure="QEMU fails.", remedy="Reinstall it.")
        # QEMU 9 stopped accepting plugins that declare the first version of its interface.
        version = 1 if re.search(r"version [0-8]\.", about) else 2

        def build(folder: Path) -> None:
            compiler = find_tool("g++", "sudo apt install g++")
            run_tool(
                *(compiler, "-O2", "-std=c++17", "-shared", "-fPIC", f"-DPLUGIN_VERSION={version}"),
                *sorted(PLUGIN_SOURCE.glob("*.cpp")),
                *("-o", folder / "plugin.so"),
                failure="The plugin that counts cycles could not be built.",
                remedy="Check that g++ supports C++17.",
            )

        name = f"plugin/{version}-{folder_digest(PLUGIN_SOURCE)}"
        return cached_folder(name, build) / "plugin.so"
