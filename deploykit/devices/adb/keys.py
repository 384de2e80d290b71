"""The RSA keys that a phone knows this computer by: the same ones that adb uses."""

import os
from pathlib import Path

from adb_shell.auth.keygen import keygen, write_public_keyfile
from adb_shell.auth.sign_pythonrsa import PythonRSASigner
from filelock import FileLock

from deploykit.support.errors import SetupError, summarize
from deploykit.support.files import cache_dir, scratch_dir


def own_key_path() -> Path:
    return Path(os.environ.get("ANDROID_USER_HOME") or Path.home() / ".android") / "adbkey"


def load_keys() -> list[PythonRSASigner]:
    """The user's key, made if there is none, and then those of ADB_VENDOR_KEYS."""
    own = own_key_path()
    with FileLock(cache_dir() / "adbkey.lock"):  # Each device's thread comes here.
        if not own.exists() or not own.stat().st_size:  # A kill may have left it empty.
            own.parent.mkdir(parents=True, exist_ok=True)
            own.touch(mode=0o600)
            keygen(str(own))
    paths = [own]
    for entry in filter(None, os.environ.get("ADB_VENDOR_KEYS", "").split(os.pathsep)):
        paths += sorted(Path(entry).glob("*.adb_key")) if Path(entry).is_dir() else [Path(entry)]
    return [_signer(path) for path in paths]


def _signer(private: Path) -> PythonRSASigner:
    try:
        with scratch_dir() as folder:  # CI usually holds only the private half.
            write_public_keyfile(str(private), str(folder / "public"))
            return PythonRSASigner((folder / "public").read_text(), private.read_text())
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(
            f"The adb key {private} cannot be read ({summarize(error)}).",
            "Replace it with one made by `adb keygen`.",
        ) from error
