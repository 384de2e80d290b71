"""State reaches the program wherever the model keeps it, or is refused by its name."""

import runpy
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune, weight_norm

import deploykit
from tests.support.models import export_module, worst_db, write_model

NO_FP16 = "arm64-baseline"
TOTAL = [0.0]


class Stream(nn.Module):
    """`step(self, frame)` comes before a layer, and keeps its state in the given attributes."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step, self.layer = step, nn.Linear(8, 8)
        vars(self).update(attributes)

    def forward(self, frame):
        return self.layer(self.step(self, frame))


def frames(count, width=8, offset=1.0):
    return [(frame + offset,) for frame in torch.randn(count, 1, width)]


def rebinds(self, frame):
    self.mean = 0.995 * self.mean + 0.005 * frame
    return frame - self.mean


def writes_in_place(self, frame):
    return frame - self.mean.lerp_(frame, 0.005)


def delays(self, frame):
    oldest, self.mean, self.last = self.mean, self.last, frame
    return oldest + 0.1 * frame


@pytest.mark.parametrize("step", [rebinds, writes_in_place, delays])
def test_a_tensor_attribute_becomes_state(step, tmp_path):
    model = nn.Sequential(Stream(step, mean=torch.zeros(1, 8), last=torch.zeros(1, 8)))
    artifact = export_module(
        model, (torch.zeros(1, 8),), tmp_path, samples=frames(8), precision="fp32"
    )
    assert artifact.manifest.stateful
    assert worst_db(artifact, model, frames(300)) > 80


def test_methods_pass_state_through_a_tensor_attribute(tmp_path):
    body = """
    import deploykit

    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = torch.zeros(4)

        def store(self, x):
            self.kept = 2 * x

        def add(self, x):
            return x + self.kept

    def build():
        methods = {name: deploykit.Method(torch.zeros(4)) for name in ("store", "add")}
        return Memory().eval(), methods
    """
    artifact = deploykit.export(write_model(tmp_path / "model.py", body), tmp_path / "out")
    with deploykit.open_artifact(artifact) as run:
        run(torch.ones(4), method="store")
        assert run(torch.ones(4), method="add")[0].tolist() == [3] * 4


def starts_as_none(self, frame):
    self.mean = frame if self.mean is None else 0.999 * self.mean + 0.001 * frame
    return frame + self.mean


def keeps_the_first(self, frame):
    if not hasattr(self, "first"):
        self.first = frame
    return frame + self.first


def keeps_a_history(self, frame):
    self.history.append(frame)
    return sum(self.history)


def has_a_helper(self, frame):
    self.filter.mean = 0.999 * self.filter.mean + 0.001 * frame
    return frame - self.filter.mean


def fades_in(self, frame):
    self.calls += 1
    return frame * (1 + self.calls / 1000)


def warms_up(self, frame):
    self.calls += 1
    return frame * (2 if self.calls > 200 else 1)


def uses_a_global(_, frame):
    TOTAL[0] += 0.001
    return frame + TOTAL[0]


@pytest.mark.parametrize(
    ("step", "attributes", "named"),
    [
        (starts_as_none, {"mean": None}, "self.0.mean"),
        (keeps_the_first, {}, "self.0.first"),
        (keeps_a_history, {"history": deque(maxlen=4)}, "self.0.history"),
        (has_a_helper, {"filter": SimpleNamespace(mean=torch.zeros(1, 8))}, "self.0.filter.mean"),
        (fades_in, {"calls": 0}, "self.0.calls"),
        (warms_up, {"calls": 0}, "self.0.calls"),
        (uses_a_global, {}, "outside the module"),
    ],
)
def test_other_state_is_refused_by_its_name(step, attributes, named, tmp_path):
    model, data = nn.Sequential(Stream(step, **attributes)), frames(8)
    with pytest.raises(deploykit.VerificationError, match=named):
        export_module(model, data[0], tmp_path, samples=data, precision="fp32", rewrite=False)


def test_attributes_that_change_no_result_are_no_state(tmp_path):
    def step(self, frame):
        self.calls, self.latest = self.calls + 1, frame
        if self.table is None:
            self.table = torch.arange(8.0)
        return frame + self.table

    stream = Stream(step, calls=0, latest=torch.zeros(1, 8), table=None)
    pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
    model, data = nn.Sequential(stream, pruned, weight_norm(nn.Linear(8, 8))), frames(8)
    artifact = export_module(model, data[0], tmp_path, samples=data, precision="fp32")
    assert not artifact.manifest.stateful
    assert worst_db(artifact, model, frames(4)) > 80


class RunningMean(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.first, self.second, self.rate = nn.Linear(128, 128), nn.Linear(128, 128), rate
        self.register_buffer("mean", torch.zeros(1, 128))

    def forward(self, frame):
        hidden = self.first(frame).relu()
        self.mean.copy_(self.mean * (1 - self.rate) + hidden * self.rate)
        return self.second(hidden - self.mean)


@pytest.mark.parametrize(("backend", "offset"), [("xnnpack", 1), ("xnnpack", 12), ("qnnpack", 1)])
def test_state_that_outlives_calibration_spoils_nothing(backend, offset, tmp_path):
    model, data = RunningMean(0.002), frames(32, 128, offset)
    artifact = export_module(
        model, data[0], tmp_path, samples=data, backend=backend, target=NO_FP16
    )
    assert worst_db(artifact, model, frames(1500, 128, offset)) > 21


def test_state_that_has_settled_keeps_static_int8(tmp_path):
    model, data = RunningMean(0.3), frames(48, 128)
    artifact = export_module(model, data[0], tmp_path, samples=data, precision="int8", min_sqnr=15)
    assert artifact.manifest.layer_precisions == {"int8": 1}


@pytest.mark.parametrize(
    "data",
    [
        "def calibration():\n    return frames(32, 128)",
        "def calibration():\n    return [frames(16, 128) for _ in range(4)]\n"
        "def drive(app, sample):\n    for frame in sample:\n        app.step(*frame)",
    ],
    ids=["in turn", "driven"],
)
def test_the_state_of_a_named_method_may_outlive_calibration_too(data, tmp_path):
    body = f"""
import deploykit
from tests.exporting.test_state import RunningMean, frames

def build():
    torch.manual_seed(0)
    module = nn.ModuleDict({{"step": RunningMean(0.002)}})
    return module.eval(), {{"step": deploykit.Method(frames(1, 128)[0])}}

{data}
"""
    path = write_model(tmp_path / "model.py", body)
    artifact = deploykit.export(path, tmp_path / "out", target=NO_FP16)
    model = runpy.run_path(str(path))["build"]()[0].step
    assert worst_db(artifact, model, frames(1500, 128), method="step") > 21
