"""Runs converted models in the peers' runtimes, on one thread. It imports nothing of ours.

    python peer_runtimes.py FOLDER MODEL OPTIONS

As a script, it calls the model on FOLDER/input0.npz and then on FOLDER/input1.npz. It writes the
outputs and the time of the second call into FOLDER/outputs.npz. The options are in JSON.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

Call = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
Options = Mapping[str, bool | int]
_MNN_HINTS = {"winograd_level": 3, "dynamic_quantization": 5}


def load(file: Path, options: Options) -> Call:
    if file.suffix == ".param":
        return _ncnn(file, options)
    if file.suffix == ".mnn":
        return _mnn(file, options)
    return _onnx(file) if file.suffix == ".onnx" else _litert(file)


def _onnx(file: Path) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [source.name for source in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _litert(file: Path) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(file), num_threads=1)
    interpreter.allocate_tensors()
    sources = interpreter.get_input_details()
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def call(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for source, array in zip(sources, inputs, strict=True):
            # LiteRT's converter narrows int64 inputs, such as token ids, to int32.
            interpreter.set_tensor(source["index"], array.astype(source["dtype"], copy=False))
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return call


def _ncnn(file: Path, options: Options) -> Call:
    import ncnn

    net = ncnn.Net()
    for name, value in {"num_threads": 1, **options}.items():
        setattr(net.opt, name, value)
    if net.load_param(str(file)) or net.load_model(str(file.with_suffix(".bin"))):
        raise RuntimeError("ncnn cannot load the model")
    # Only an embedding takes integers. Every other layer would read their bits as floats.
    indices = re.findall(r"(?m)^Embed +\S+ +1 1 (\S+)", file.read_text())
    sources = {name: "i4" if name in indices else "f4" for name in sorted(net.input_names())}
    results = sorted(net.output_names())

    def call(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """pnnx drops the batch dimension."""
        with net.create_extractor() as extractor:
            for (name, kind), array in zip(sources.items(), inputs, strict=True):
                row = array[0].astype(kind, copy=False)
                extractor.input(name, ncnn.Mat(row).clone())
            outputs = [extractor.extract(name) for name in results]
        if any(status for status, _ in outputs):
            raise RuntimeError("ncnn cannot run the model")
        return [np.array(output)[None] for _, output in outputs]

    return call


def _mnn(file: Path, options: Options) -> Call:
    import MNN

    config = {"backend": 0, "numThread": 1, "precision": 0, "memory": 0, **options}
    manager = MNN.nn.create_runtime_manager((config,))
    for name in options.keys() & _MNN_HINTS.keys():
        manager.set_hint(_MNN_HINTS[name], options[name])
    module = MNN.nn.load_module_from_file(
        str(file), [], [], runtime_manager=manager, shape_mutable=False
    )
    names = module.get_info()["inputNames"]  # They end in the number of the input.
    order = [int(re.search(r"\d+$", name)[0]) for name in names]
    expr = MNN.expr

    def variable(array: np.ndarray) -> object:
        kind, own = ("f4", expr.float) if array.dtype.kind == "f" else ("i4", expr.int)
        return expr.const(array.astype(kind, copy=False), list(array.shape), expr.NCHW, own)

    def call(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = module.forward([variable(inputs[index]) for index in order])
        plain = [expr.convert(output, expr.NCHW) for output in outputs]
        return [np.array(output.read()) for output in plain]

    return call


def main() -> None:
    folder = Path(sys.argv[1])
    first, second = (list(np.load(folder / f"input{index}.npz").values()) for index in range(2))
    call = load(Path(sys.argv[2]), json.loads(sys.argv[3]))
    outputs = list(call(first))
    start = time.monotonic_ns()
    later = call(second)
    duration_ns = time.monotonic_ns() - start
    np.savez(folder / "outputs.npz", duration_ns, *outputs, *later)


if __name__ == "__main__":
    main()
