"""Real models whose sizes depend on data, served from their folders, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from benchmarks.models.computed_sizes import DETECTOR, KOKORO, PIPER

import onnx
from harness import serve
from kernelserve_client import Client

pytestmark = pytest.mark.timeout(900)  # a first run downloads the models


def test_piper_speaks_as_in_onnx_runtime():
    session = onnxruntime.InferenceSession(PIPER.file())
    with serve("--models", PIPER.file().parent) as server, Client(server.url) as ks:
        for inputs in (*PIPER.samples(), PIPER.inputs(1, 1)):
            (theirs,) = session.run(None, inputs)
            ours = ks.run_model(PIPER.name, inputs).output
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3, strict=True)

        noisy = PIPER.samples()[0] | {"scales": np.float32([0.667, 1, 0.8])}
        first, second = (ks.run_model(PIPER.name, noisy).output for _ in range(2))
        assert np.isfinite(first).all() and not np.array_equal(first, second)


def test_kokoro_is_that_of_onnx_runtime_on_both_sides_of_its_phases():
    """It takes the phases of an STFT's bins, some of which hold nothing but rounding errors. So
    ONNX Runtime goes on from our bins, which must be close to its own."""
    proto = onnx.load(KOKORO.file())
    (stft,) = (node for node in proto.graph.node if node.op_type == "STFT")
    bins, stft.output[0] = stft.output[0], "own"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(bins, onnx.TensorProto.FLOAT, None))
    proto.graph.output.add(name="own")
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    with serve("--models", KOKORO.file().parent) as server, Client(server.url) as ks:
        for inputs in KOKORO.samples():
            ours = ks.run_model(KOKORO.name, inputs, ["waveform", bins])
            waveform, own = session.run(None, inputs | {bins: ours[bins]})
            # Its source is the sine of a float32 in the thousands.
            np.testing.assert_allclose(ours[bins], own, rtol=0, atol=2e-2, strict=True)
            allowed = 1e-3 * np.abs(waveform).max()
            np.testing.assert_allclose(ours.waveform, waveform, rtol=0, atol=allowed, strict=True)


def test_the_detector_finds_the_same_boxes():
    session = onnxruntime.InferenceSession(DETECTOR.file())
    blank = {"pixel_values": np.zeros((1, 3, 64, 64), np.float32)}
    counts = []
    with serve("--models", DETECTOR.file().parent) as server, Client(server.url) as ks:
        for inputs in (*DETECTOR.samples(), blank):
            (theirs,) = session.run(None, inputs)
            ours = ks.run_model(DETECTOR.name, inputs).boxes
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3, strict=True)
            counts.append(len(ours))
    assert counts[0] > counts[1] > counts[2] == 0
