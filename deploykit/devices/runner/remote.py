"""Runs jobs with the runner on a device."""

import uuid

from deploykit.devices.base import Device
from deploykit.devices.reconnect import patience_s
from deploykit.devices.runner.bundle import Bundle
from deploykit.devices.runner.crashes import diagnose, read_logcat
from deploykit.devices.runner.protocol import Job, Measurement, read_measurement
from deploykit.devices.runner.supervisor import PID_FILE, stop_and_remove, supervised
from deploykit.devices.store import Store
from deploykit.formats.options import DEFAULT_TIMEOUT_S
from deploykit.support.errors import DeviceTimeoutError, RunnerError
from deploykit.support.files import scratch_dir

_LARGEST_RESULT_BYTES = 512 << 20


class RemoteRunner:
    def __init__(self, device: Device, bundle: Bundle, store: Store | None = None) -> None:
        self.device = device
        self.bundle = bundle
        self.store = store or Store(device)
        # The folders on the device, each with the calls whose inputs it holds.
        self._inputs: list[tuple[Job, str]] = []

    def stage(self, job: Job) -> tuple[str, str, str]:
        """Push what the device lacks; return where the bundle, the model and the inputs are."""
        self.bundle.require_format("The program", job)
        bundle = self.store.put(self.bundle.files(), "the runner", public=True)
        model = self.store.put({"model": job.program}, "the model")
        inputs = next((folder for seen, folder in self._inputs if _same_inputs(seen, job)), None)
        if inputs is None:
            inputs = self._put_inputs(job)
            self._inputs.append((job, inputs))
        return bundle, f"{model}/model", inputs

    def run(self, job: Job, timeout: float = DEFAULT_TIMEOUT_S) -> Measurement:
        bundle, model, inputs = self.stage(job)
        work = f"{self.device.root}/jobs/{uuid.uuid4().hex}"
        try:
            with scratch_dir() as local:
                (local / "job").write_text(job.to_json(model, inputs, timeout))
                self.device.push(local / "job", f"{work}/job")
            command = self.bundle.command(bundle, f"{work}/job", f"{work}/result")
            self._execute(command, work, timeout)
            return self._read(self.device.pull(f"{work}/result", _LARGEST_RESULT_BYTES), job)
        finally:
            self.device.clean_up(stop_and_remove(work))

    def _put_inputs(self, job: Job) -> str:
        with scratch_dir() as local:
            files = job.write_inputs(local)
            return self.store.put(files, "the inputs") if files else ""

    def _execute(self, command: str, work: str, timeout: float) -> None:
        script = supervised(command, work, patience_s())
        try:
            done = self.device.shell(script, timeout=timeout, check=False)
        except DeviceTimeoutError as error:
            raise DeviceTimeoutError(
                self.device.id,
                f"the runner did not finish within {timeout:g} s.",
                "Raise --timeout, or lower --iterations and --warmup.",
                command=command,
                output=error.output,
            ) from error
        if done.exit_code:
            raise RunnerError(
                self.device.id,
                *diagnose(done, read_logcat(self.device, f"{work}/{PID_FILE}")),
                command=command,
                output=done.output,
                command_exit_code=done.exit_code,
            )

    def _read(self, content: bytes, job: Job) -> Measurement:
        try:
            return read_measurement(content, job)
        except ValueError as error:
            raise RunnerError(
                self.device.id,
                "the runner's result file is damaged.",
                "Check the device's free space, then try again.",
                output=str(error),
            ) from error


def _same_inputs(first: Job, second: Job) -> bool:
    """Whether both jobs hold the very same arrays, and write them in the same way."""
    one, other = ([id(call.inputs) for call in job.calls] for job in (first, second))
    return first.format == second.format and one == other
