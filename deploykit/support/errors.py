"""The errors that users see, each with a cause, a remedy and an exit code."""

from collections.abc import Iterable
from enum import IntEnum

_LONGEST_SUMMARY = 300


class ExitCode(IntEnum):
    OK = 0
    VERDICT_FAILED = 1
    BAD_INPUT = 2
    ENVIRONMENT = 3


def worst_exit_code(codes: Iterable[ExitCode]) -> ExitCode:
    mildest_first = (ExitCode.OK, ExitCode.VERDICT_FAILED, ExitCode.ENVIRONMENT, ExitCode.BAD_INPUT)
    return max(codes, key=mildest_first.index, default=ExitCode.OK)


class DeploykitError(Exception):
    """An error with a remedy. `detail`, such as a compiler's log, is shown only with --verbose."""

    exit_code = ExitCode.ENVIRONMENT

    def __init__(self, message: str, remedy: str, *, detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.detail = detail

    def __reduce__(self) -> tuple[object, ...]:
        """Lets the error be pickled in a worker process, whatever a subclass's __init__ takes."""
        return Exception.__new__, (type(self), *self.args), vars(self)

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}"


class BadInputError(DeploykitError):
    """A file, name or combination of options that the user has to change."""

    exit_code = ExitCode.BAD_INPUT


class VerificationError(DeploykitError):
    """No artifact that runs and matches the eager model could be made."""

    exit_code = ExitCode.VERDICT_FAILED


class SetupError(DeploykitError):
    """This computer lacks a tool, or a build or download failed."""


class DeviceError(DeploykitError):
    """A device could not be reached, or a command on it failed."""

    def __init__(
        self,
        device: str,
        message: str,
        remedy: str,
        *,
        command: str = "",
        output: str = "",
        command_exit_code: int | None = None,
    ) -> None:
        detail = f"$ {command}\n{output}" if command else output
        super().__init__(f"{device}: {message}", remedy, detail=detail)
        self.device = device
        self.command = command
        self.output = output
        self.command_exit_code = command_exit_code


class DeviceTimeoutError(DeviceError):
    """A device did not finish in time."""


class DeviceLostError(DeviceError):
    """A device is no longer this job's to use: it is gone, or its lease or turn has ended."""


class RunnerError(DeviceError):
    """The runner started, but crashed or could not run the model."""


def summarize(error: BaseException) -> str:
    """Describes an exception from someone else's code in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= _LONGEST_SUMMARY else text[:_LONGEST_SUMMARY] + "..."
