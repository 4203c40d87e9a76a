"""Real models keep their results when they are loaded at a lower precision."""

import numpy as np
import pytest
from benchmarks.models import MODELS

pytestmark = pytest.mark.timeout(900)  # a first run exports the models


@pytest.mark.parametrize(("name", "rounded"), [("minilm", 36), ("tagger", 4)])
def test_each_token_stays_close_in_int8(server, ks, name, rounded):
    file, inputs = MODELS[name].file(), MODELS[name].samples()[0]
    models = ks.load(file), ks.load(file, precision="int8")
    assert (
        len(server.request("GET", f"/v1/models/{models[1].name}").body["layers"]["int8"]) == rounded
    )
    (x,), (y,) = (ks.run_model(model, inputs).outputs.values() for model in models)
    cosines = (x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1)
    assert 0.99 <= cosines.mean() < 1 and cosines.min() > 0.95
