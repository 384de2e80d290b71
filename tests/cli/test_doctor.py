from importlib import metadata

from tests.support.commands import assert_exits, invoke


def test_a_complete_set_up_passes():
    assert_exits(invoke("doctor"), 0, "executorch 1.5.1")


def test_each_missing_program_comes_with_its_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    packages = ("adb", "qemu-system-arm", "g++-arm-linux-gnueabihf", "mmdebstrap")
    assert_exits(invoke("doctor"), 3, *(f"sudo apt install {it}" for it in packages))


def test_an_unsupported_executorch_is_said_before_anything_loads(monkeypatch, conv_net, tmp_path):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda it: "1.6.0" if it == "executorch" else real(it))
    result = invoke("export", conv_net, "-o", tmp_path)
    assert_exits(result, 3, "executorch 1.6.0 is installed", "executorch==1.5.1")
    assert "Loading" not in result.output
