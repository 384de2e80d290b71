"""A source of samples that does not end is stopped, and a long one is used from end to end."""

import time

import pytest

import deploykit
from deploykit import BadInputError, ExportOptions
from tests.support.models import write_model

# Each source gives up some way past its limit, so that a test fails and does not hang.
SOURCES = """
    import time

    def small(*_):
        yield from (torch.ones(1, 4) for _ in range(110_000))
        raise RuntimeError("It was not stopped.")

    def large(*_):
        yield from ((torch.ones(1, 4), torch.ones(1).expand(1 << 28)) for _ in range(9))
        raise RuntimeError("It was not stopped.")

    def slow(*_):
        for _ in range(9):
            time.sleep(20.5)
            yield torch.ones(1, 4)
        raise RuntimeError("It was not stopped.")

    def methods(**settings):
        return nn.Tanh().eval(), {"forward": deploykit.Method(torch.ones(1, 4), **settings)}

    import deploykit
"""
USES = {
    "plain": """
    build = lambda: (nn.Tanh().eval(), torch.ones(1, 4))
    calibration = SOURCE
    """,
    "preprocess": """
    build = lambda: (nn.Tanh().eval(), torch.ones(1, 4))
    preprocess = SOURCE
    """,
    "method": """
    build = lambda: methods(calibration=SOURCE())
    """,
    "drive": """
    build, calibration = methods, SOURCE
    drive = lambda model, sample: model.forward(sample)
    """,
}


@pytest.fixture(autouse=True)
def _sleep_only_moves_the_clock(monkeypatch):
    slept, now, sleep = [0.0], time.monotonic, time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: slept.append(s) if s > 20 else sleep(s))
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(slept))


def export(folder, body, **settings):
    model = write_model(folder / "model.py", SOURCES + body)
    options = ExportOptions(precision="fp32", cache=False, **settings)
    return deploykit.export(model, folder / "artifact", options=options)


@pytest.mark.parametrize(
    ("use", "source", "limit"),
    [
        *((use, "slow", "60 seconds") for use in USES),
        ("drive", "small", "100,000 samples"),
        ("drive", "large", "4 GB"),
        ("preprocess", "large", "4 GB"),
    ],
)
def test_an_endless_source_is_refused_at_a_limit(use, source, limit, tmp_path):
    settings = {"calibration": tmp_path / "model.py"} if use == "preprocess" else {}
    with pytest.raises(BadInputError, match=f"does not end within the limit of {limit}"):
        export(tmp_path, USES[use].replace("SOURCE", source), **settings)


def test_a_source_with_a_length_may_take_its_time(tmp_path):
    loader = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            time.sleep(20.5)
            return torch.full((4,), index / 9)

    loader = lambda: torch.utils.data.DataLoader(Slow())
    """
    assert export(tmp_path, loader + USES["plain"].replace("SOURCE", "loader")).program.is_file()


@pytest.mark.parametrize("from_files", [False, True])
def test_drive_gets_samples_from_all_over_the_data(from_files, tmp_path):
    body = """
    from pathlib import Path

    build, calibration = methods, lambda: iter(range(1000))
    preprocess = lambda path: iter(range(100 * int(path.stem), 100 * int(path.stem) + 100))

    def drive(model, number):
        with Path(__file__).with_name("seen").open("a") as seen:
            print(number, file=seen)
        model.forward(torch.full((1, 4), number / 1000))
    """
    (folder := tmp_path / "data").mkdir()
    for number in range(10):
        (folder / f"{number}.txt").touch()
    export(tmp_path, body, **({"calibration": folder} if from_files else {}))
    seen = set(map(int, (tmp_path / "seen").read_text().split()))
    assert len(seen) == 200
    assert {number // 100 for number in seen} == set(range(10))
