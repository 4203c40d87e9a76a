"""A pytest plugin: `--suite NAME` says which test files run. A file that is named always runs."""

from fnmatch import fnmatch
from pathlib import Path

TESTS = Path(__file__).parent

# Patterns are relative to this folder, and `*` also matches a slash. The last one that matches a
# file decides, and one that starts with `!` leaves it out.

# These need more than the `test` extra. Every other file is in the default suite.
OPTIONAL = {
    "torch": ["*_torch.py"],
    "models": ["real_models/*"],
    "examples": ["examples/*"],
    "compatibility": ["compatibility/*"],
    "packaging": ["packaging/*"],
    "browser": ["browser/*"],
    "deploy": ["deploy/*", "!*/test_image.py", "!*/test_compose_up.py", "!*/test_arm.py"],
    "image": ["deploy/test_image.py"],
    "compose": ["deploy/test_compose_up.py"],
    "arm": ["deploy/test_arm.py"],
}
# These run tests again, on another build of the native module. They leave out the files that test
# only Python, or that reach no kernel that the others do not.
KERNELS = [
    "ops/*",
    "!ops/test_catalogue.py",
    "!ops/test_checks.py",
    "!ops/test_converters_torch.py",
    "!ops/test_mistakes.py",
    "!ops/test_named_sizes.py",
    "onnx/test_halves.py",
    "onnx/test_nodes.py",
    "onnx/test_passes_memory.py",
    "onnx/test_random_graphs.py",
    "runtime/scheduling/test_batching.py",
]
REPEATED = {
    "sanitized": [
        *KERNELS,
        "api/http/test_fuzz.py",
        "generation/test_batching.py",
        "generation/test_decoder_sequences.py",
        "models/test_programs.py",
        "onnx/test_fuzz.py",
        "onnx/test_numbers.py",
        "state/test_variables.py",
    ],
    "races": [
        "generation/test_batching.py",
        "runtime/scheduling/test_batch*",
        "runtime/scheduling/test_lanes.py",
        "runtime/scheduling/test_preemption.py",
        "state/test_sequences_batching.py",
    ],
    "onednn-current": [
        *KERNELS,
        "models/test_precision.py",
        "!ops/test_gradients_torch.py",
        "!ops/rnn/test_lstm_grad_torch.py",
        # These kernels do not call oneDNN.
        "!ops/conv/test_pooling.py",
        "!ops/conv/test_resize.py",
        "!ops/elementwise/*",
        "!ops/indexing/*",
        "!ops/optim/*",
        "!ops/gemm/test_plans_blocks.py",
        "!ops/test_exact_integers.py",
        "!ops/test_float64.py",
        "!ops/test_long_rows.py",
    ],
}
SUITES = ["default", *OPTIONAL, *REPEATED]


def matches(file, patterns):
    matching = [each for each in patterns if fnmatch(file, each.removeprefix("!"))]
    return bool(matching) and not matching[-1].startswith("!")


def is_in(file, suite):
    if suite == "default":
        return not any(matches(file, patterns) for patterns in OPTIONAL.values())
    return matches(file, (OPTIONAL | REPEATED)[suite])


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, default="default", help="see tests/suites.py")


def pytest_report_header(config):
    return f"suite: {config.option.suite}"


def pytest_ignore_collect(collection_path, config):
    if collection_path.match("test_*.py") and collection_path.is_relative_to(TESTS):
        file = collection_path.relative_to(TESTS).as_posix()
        if not is_in(file, config.option.suite):
            return True
    return None
