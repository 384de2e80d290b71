import os
import socket
from pathlib import Path

import pytest

import deploykit
from deploykit.devices.adb.server import ServerDevice
from deploykit.devices.discovery import default_device, open_device
from deploykit.devices.probing.facts import parse_facts, split_answers
from deploykit.devices.virtual.machine import free_port, kept_phones, virtual_phone
from deploykit.support.errors import BadInputError, DeviceError
from tests.support.commands import invoke


def test_no_phone_is_an_error_that_offers_emulation_but_does_not_take_it(adb):
    with pytest.raises(DeviceError, match="--device virtual"):
        default_device()


def test_the_one_phone_is_used_and_several_must_be_chosen_from(
    adb, phone, baseline_phone, monkeypatch
):
    adb("connect", phone.address)
    assert default_device() == phone.address
    assert isinstance(open_device(phone.address), ServerDevice)
    adb("connect", baseline_phone.address)
    with pytest.raises(BadInputError, match=baseline_phone.address):
        default_device()
    monkeypatch.setenv("ANDROID_SERIAL", baseline_phone.address)
    assert default_device() == baseline_phone.address


def test_a_server_is_found_by_adb_server_socket(adb, phone, monkeypatch):
    adb("connect", phone.address)
    monkeypatch.setenv(
        "ADB_SERVER_SOCKET", f"tcp:localhost:{os.environ['ANDROID_ADB_SERVER_PORT']}"
    )
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(free_port()))
    assert default_device() == phone.address


def test_devices_lists_each_route(adb, phone):
    adb("connect", phone.address)
    lines = invoke("devices").output.splitlines()
    assert (
        sum(phone.address in line and "emulated" in line and "dotprod" in line for line in lines)
        == 2
    )
    assert any(line.split()[0] == "host" for line in lines)


def test_an_unknown_serial_and_a_closed_port_name_the_device(adb):
    with pytest.raises(DeviceError, match=r"^R5CT: no such device"):
        open_device("R5CT")
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(DeviceError, match=f"^{address}: the device cannot be reached"):
        open_device(address)


def test_an_android_system_is_known_by_its_properties_not_by_its_kernel():
    output = "@abis\narmeabi-v7a,armeabi\n\n@model\nGalaxy A13\n\n"
    output += "@qemu\n\n\n@machine\naarch64\n@present\n0-7\n"
    facts = parse_facts(split_answers(output), is_host=False)
    assert (facts.model, facts.cores, facts.emulated) == ("Galaxy A13", 8, False)
    assert "runs armeabi-v7a" in facts.mismatch(deploykit.load_target("arm64-baseline"))


def test_a_phone_on_demand_listens_on_loopback_and_is_gone_afterwards():
    target = deploykit.Target(abi="arm64-v8a", emulated_cpu="cortex-a72")
    with virtual_phone(target) as phone, phone.connect() as device:
        assert device.shell("uname -m").output == "aarch64\n"
        listeners = [line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert {it[:8] for it in listeners if it.endswith(f":{phone.port:04X}")} == {"0100007F"}
    assert not phone.running
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", phone.port))


def test_start_keeps_one_phone_until_stop(tmp_path):
    target = tmp_path / "n1.toml"
    target.write_text('abi = "arm64-v8a"\nemulated_cpu = "neoverse-n1"\n')
    try:
        first, second = (invoke("virtual", "start", "--target", target).stdout for _ in range(2))
        (kept,) = (it for it in kept_phones() if it.cpu == "neoverse-n1")
        assert first == second == f"{kept.address}\n"
    finally:
        stopped = invoke("virtual", "stop", "--target", target).output
    assert "Stopped" in stopped
    assert not kept.running


def test_a_cpu_that_qemu_lacks_is_named():
    target = deploykit.Target(abi="arm64-v8a", emulated_cpu="cortex-z1")
    with virtual_phone(target) as phone, pytest.raises(DeviceError, match="cortex-z1"):
        phone.connect()
