"""Debian's adbd asks for no key, so a gate in front of it does, as Android's adbd would."""

import os
import select
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, utils

from deploykit.devices.adb import direct
from deploykit.devices.adb.keys import load_keys
from deploykit.devices.discovery import open_device
from deploykit.support.errors import DeviceError

HEADER = struct.Struct("<4s5I")
SIGNATURE = 2


def read_packet(stream):
    header = stream.recv(HEADER.size, socket.MSG_WAITALL)
    _, kind, _, length, _, _ = HEADER.unpack(header)
    return header, kind, stream.recv(length, socket.MSG_WAITALL)


def admits(client, trusted):
    while True:
        token = os.urandom(20)
        magic = int.from_bytes(b"AUTH", "little") ^ 0xFFFFFFFF
        client.sendall(HEADER.pack(b"AUTH", 1, 0, len(token), sum(token), magic) + token)
        _, kind, signature = read_packet(client)
        if kind != SIGNATURE:
            client.recv(1)  # The prompt stays on the screen until the client gives up.
            return False
        with suppress(InvalidSignature):
            trusted.verify(signature, token, padding.PKCS1v15(), utils.Prehashed(hashes.SHA1()))
            return True


@contextmanager
def gate(phone, private_key):
    trusted = serialization.load_pem_private_key(private_key.read_bytes(), None).public_key()

    def serve():
        with listener.accept()[0] as client:
            header, _, banner = read_packet(client)
            if admits(client, trusted):
                with socket.create_connection(("127.0.0.1", phone.port)) as adbd:
                    adbd.sendall(header + banner)
                    while data := (source := select.select([client, adbd], [], [])[0][0]).recv(
                        65536
                    ):
                        (adbd if source is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        thread.join(10)


@pytest.fixture
def other_key(tmp_path, monkeypatch):
    """A key that the phone knows and that is not this user's; only its private half exists."""
    with monkeypatch.context() as patch:
        patch.setenv("ANDROID_USER_HOME", str(tmp_path))
        load_keys()
    (tmp_path / "adbkey.pub").unlink()
    return tmp_path / "adbkey"


def test_the_users_own_key_is_made_privately_and_signs(phone):
    load_keys()
    key = Path(os.environ["ANDROID_USER_HOME"], "adbkey")
    assert key.stat().st_mode & 0o077 == 0
    with gate(phone, key) as address, open_device(address) as device:
        assert device.shell("echo in").output == "in\n"


def test_a_vendor_key_is_tried_too(phone, other_key, monkeypatch):
    monkeypatch.setenv("ADB_VENDOR_KEYS", str(other_key))
    with gate(phone, other_key) as address, open_device(address) as device:
        assert device.shell("echo in").output == "in\n"


def test_an_unknown_key_is_reported_as_unauthorized(phone, other_key, monkeypatch):
    monkeypatch.setattr(direct, "AUTHORIZE_TIMEOUT_S", 0.5)
    with gate(phone, other_key) as address, pytest.raises(DeviceError, match="not authorized"):
        open_device(address)


def test_a_port_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        device = direct.DirectDevice(*listener.getsockname())
        with pytest.raises(DeviceError, match="timed out"):
            device.connect(timeout=0.5)
