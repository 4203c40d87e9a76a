import runpy
from pathlib import Path


def test_the_operator_reference_matches_the_declarations():
    writer = runpy.run_path(str(Path(__file__).parents[1] / "docs/write_reference.py"))
    assert writer["PAGE"].read_text() == writer["render"](), "run `make docs`"
