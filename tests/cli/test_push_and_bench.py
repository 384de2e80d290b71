import json
import re
import shutil

import numpy as np
import pytest

import deploykit
from deploykit.bench.session import Session
from deploykit.bench.subject import load_subject
from deploykit.devices.probing.facts import probe
from deploykit.devices.virtual.machine import free_port
from tests.support.commands import assert_exits, invoke, rows_of, spawn
from tests.support.faults import NarrowDevice
from tests.support.models import write_model


def test_a_model_goes_to_the_phone_beside_the_stock_export(conv_net, phone, tmp_path):
    result = invoke(
        "push-and-bench",
        conv_net,
        "--device",
        "virtual",
        "--with-stock",
        "--precision",
        "int8",
        "-o",
        tmp_path,
    )
    assert result.exit_code == 0, result.output
    ours, stock = rows_of(tmp_path)
    assert (ours["name"], stock["name"]) == ("conv_net", "conv_net (stock)")
    assert ours["instructions"] < stock["instructions"] / 2
    assert ours["device"]["emulated"]
    assert (ours["status"], ours["abi"], ours["threads"], ours["target"]) == (
        "ok",
        "arm64-v8a",
        1,
        "arm64-dotprod",
    )
    assert ours["sqnr_db"] > 25
    assert "its times are no phone's" in result.stdout
    assert re.search(r"stock export takes \d\.\d\dx the instructions", result.stdout)
    assert re.search(r"\(stock\) spends \d+% where DK101 applies, most in 2", result.stdout)
    kernels = [
        json.loads((tmp_path / it["samples"]).read_text())["profile"] for it in (ours, stock)
    ]
    assert {it["module"] for it in kernels[0] if "DWConv" in it["kernel"]} == {"2"}
    assert [(it["module"], it["codes"][:1]) for it in kernels[1][:1]] == [("2", ["DK101"])]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"inference", "process CPU %", "core 0 busy %"} <= {event["name"] for event in events}


def test_both_adb_routes_count_alike_and_push_nothing_twice(artifact, phone, adb, tmp_path):
    with NarrowDevice("127.0.0.1", phone.port) as device:
        device.shell(f"rm -rf {device.root}.kept; mv {device.root} {device.root}.kept", check=False)
        session = Session(device, probe(device), deploykit.load_target(), deploykit.BenchOptions())
        with session.turn():
            series = session.series(load_subject(artifact.folder), 1)
            list(session.measure([series]))
        direct = series.row()
        adb("connect", phone.address)
        again = invoke("push-and-bench", artifact.folder, "-o", tmp_path / "again")
        device.shell(f"rm -rf {device.root}")
        afresh = invoke("push-and-bench", artifact.folder, "-o", tmp_path / "afresh")
        device.shell(f"rm -rf {device.root}; mv {device.root}.kept {device.root}", check=False)
    assert "Pushing" not in again.output
    assert "Pushing the runner" in afresh.output
    for name in ("again", "afresh"):
        (row,) = rows_of(tmp_path / name)
        assert row["instructions"] == pytest.approx(direct.instructions, rel=0.001)
        assert row["sqnr_db"] == direct.sqnr_db > 25
        assert row["device"]["emulated"]


def test_benchmarking_an_artifact_never_imports_torch(artifact, tmp_path):
    arguments = (
        "push-and-bench",
        artifact.folder,
        "--device",
        "host",
        "--threads",
        "1,2",
        "--iterations",
        "5",
        "--rounds",
        "1",
    )
    done = spawn(*arguments, "-o", tmp_path, python_flags=("-X", "importtime"))
    assert done.returncode == 0, done.stderr
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "pydantic" in imported
    assert not imported & {"torch", "executorch", "torchao"}
    assert [
        (it["threads"], it["iterations"], it["device"]["emulated"]) for it in rows_of(tmp_path)
    ] == [(1, 5, False), (2, 5, False)]


def test_help_loads_nothing_heavy():
    done = spawn("push-and-bench", "--help", python_flags=("-X", "importtime"))
    assert "--with-stock" in done.stdout
    assert not set(re.findall(r"\| +(\w+)", done.stderr)) & {"torch", "numpy", "pydantic", "rich"}


def test_a_bare_program_runs_on_synthetic_or_given_inputs(artifact, tmp_path):
    program = shutil.copy(artifact.program, tmp_path / "[red]bare.pte")
    np.save(tmp_path / "picture.npy", np.zeros((3, 24, 24)))
    common = ("push-and-bench", program, "--device", "host", "--threads", "1", "--rounds", "1")
    synthetic = invoke(*common, "-o", tmp_path / "a")
    invoke(*common, "--inputs", tmp_path / "picture.npy", "-o", tmp_path / "b")
    assert "[red]bare ran on synthetic inputs" in synthetic.output
    seen = [
        (it["inputs"], it["sqnr_db"], it["status"])
        for name in "ab"
        for it in rows_of(tmp_path / name)
    ]
    assert seen == [("synthetic", None, "ok"), ("user", None, "ok")]
    np.save(tmp_path / "picture.npy", np.zeros((24, 24, 3)))
    assert_exits(
        invoke(*common, "--inputs", tmp_path / "picture.npy"), 2, "[24, 24, 3]", "[1, 3, 24, 24]"
    )
    assert_exits(invoke(*common, "--method", "encode"), 2, "no method 'encode'", "forward")


def test_outputs_that_differ_on_the_device_fail_the_run(artifact, tmp_path):
    folder = shutil.copytree(artifact.folder, tmp_path / "artifact")
    np.save(folder / "output0.npy", -np.load(folder / "output0.npy"))
    result = invoke(
        "push-and-bench", folder, "--device", "host", "--rounds", "1", "-o", tmp_path / "run"
    )
    assert_exits(result, 1, "below the 25 dB")
    assert {row["status"] for row in rows_of(tmp_path / "run")} == {"inaccurate"}


def test_an_unreachable_device_is_a_row_and_does_not_stop_the_others(artifact, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    devices = ("--device", address, "--device", "host", "--threads", "1", "--rounds", "1")
    assert_exits(
        invoke("push-and-bench", artifact.folder, *devices, "-o", tmp_path),
        3,
        f"{address}: the device cannot be reached",
    )
    assert [(it["status"], it["latency_ms"] is None) for it in rows_of(tmp_path)] == [
        ("device_failed", True),
        ("ok", False),
    ]


def test_a_device_that_does_not_fit_the_target_is_refused(artifact, baseline_phone):
    def run(device, target):
        return invoke("push-and-bench", artifact.folder, "--device", device, "--target", target)

    assert_exits(run(baseline_phone.address, "arm64-dotprod"), 2, "needs dotprod and fp16")
    assert_exits(run(baseline_phone.address, "host"), 2, "the device runs arm64-v8a")
    assert_exits(run("virtual", "host"), 2, "no emulated_cpu")
    assert_exits(run("host", "pixel-99"), 2, "no target", "arm64-baseline")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("absent.py", None, "does not exist"),
        ("empty.pte", b"", "no ExecuTorch program"),
        ("text.pte", b"this is not a program at all", "no ExecuTorch program"),
        ("weights.pt", b"PK", "--model-arg checkpoint="),
        ("damaged.pt2", b"PK", "torch.export.save"),
        ("syntax.py", b"def build(:\n", "SyntaxError"),
        ("nothing.py", b"x = 1\n", "no function build()"),
        ("raises.py", b"def build():\n    return 1 / 0\n", "raises.py:2: ZeroDivisionError"),
        ("imports.py", b"import absent_package\n", "provides `absent_package`"),
        ("returns.py", b"def build():\n    return 3\n", "(module, example_inputs)"),
    ],
)
def test_a_bad_model_file_gets_one_message_and_exit_code_2(name, content, said, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = invoke("push-and-bench", tmp_path / name, "--device", "host", "-o", tmp_path / "run")
    assert_exits(result, 2, said)
    assert result.output.count("error:") == 1
    assert not (tmp_path / "run").exists()


def test_a_truncated_program_and_a_changed_artifact_are_refused(artifact, tmp_path):
    folder = shutil.copytree(artifact.folder, tmp_path / "artifact")
    (folder / "model.pte").write_bytes(artifact.program.read_bytes()[:-100])
    assert_exits(invoke("push-and-bench", folder / "model.pte", "--device", "host"), 2, "damaged")
    assert_exits(invoke("push-and-bench", folder, "--device", "host"), 2, "changed after export")


@pytest.mark.parametrize("name", ["thesis.tex", "model.pte", "manifest.json", "results.json"])
def test_a_folder_of_other_things_is_not_written_to(name, artifact, conv_net, tmp_path):
    (tmp_path / name).write_text("precious")
    assert_exits(
        invoke("push-and-bench", artifact.folder, "--device", "host", "-o", tmp_path),
        2,
        name,
    )
    assert_exits(invoke("export", conv_net, "-o", tmp_path), 2, name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_only_verbose_shows_tracebacks_and_library_warnings(tmp_path):
    body = """
    import warnings, logging
    warnings.warn("chatter")
    logging.warning("chatter")
    raise KeyError(1)
    """
    model = write_model(tmp_path / "model.py", body)
    quiet, verbose = (
        spawn("export", model, "-o", tmp_path / "out", *flags) for flags in ((), ("--verbose",))
    )
    assert quiet.returncode == verbose.returncode == 2
    assert [word in quiet.stderr for word in ("KeyError", "chatter", "Traceback")] == [
        True,
        False,
        False,
    ]
    assert all(word in verbose.stderr for word in ("chatter", "Traceback"))


def test_a_model_that_the_stock_quantizer_breaks_is_compared_with_stock_fp32(tmp_path):
    body = """
    class Net(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids + 1)

    def build():
        return Net(nn.Embedding(16, 32), nn.Linear(32, 32)).eval(), torch.arange(8)
    """
    model = write_model(tmp_path / "net.py", body)
    brief = ("--device", "host", "--threads", "1", "--rounds", "1", "--no-profile")
    chosen = ("--precision", "int8", "--with-stock", "-o", tmp_path / "run")
    assert_exits(invoke("push-and-bench", model, *brief, *chosen), 0, "The stock flow fails")
    assert [it["precision"] for it in rows_of(tmp_path / "run")] == ["int8", "fp32"]
