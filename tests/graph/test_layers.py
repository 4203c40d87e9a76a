"""Imports point down, and never in a circle. Those for type checkers and in functions count."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Top to bottom, as in docs/architecture.md.
LAYERS = """__main__ cli commands server api runtime.engine generation
    runtime.sequences runtime.stateful runtime.parts runtime.planning
    models runtime state formats passes ops lowering ir messages in_flight interruption settings
    errors suggestions wire bundled_sdk _native""".split()  # noqa: SIM905


def imports(folder, package):
    """For each of the package's modules, the names of all that it imports."""
    modules = {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts): path
        for path in (ROOT / folder / package).rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    found = {}
    for module, path in modules.items():
        names = found[module.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = module.split(".")[: -node.level] if node.level else []
                base = ".".join([*start, *filter(None, [node.module])])
                for name in (f"{base}.{alias.name}" for alias in node.names):
                    names.add(name if modules.keys() & {name, f"{name}.__init__"} else base)
    return found


SERVER, SDK = imports("service", "kernelserve"), imports("client", "kernelserve_client")


def layer_of(module):
    name = f"{module.removeprefix('kernelserve.')}."
    return next(index for index, layer in enumerate(LAYERS) if name.startswith(f"{layer}."))


def test_the_servers_imports_point_down():
    upward = [
        (module, name)
        for module, names in SERVER.items()
        for name in names
        if name.startswith("kernelserve.") and layer_of(name) < layer_of(module)
    ]
    assert not upward


@pytest.mark.parametrize("modules", [SERVER, SDK], ids=["server", "sdk"])
def test_there_is_no_circle(modules):
    assert modules.keys() <= set(graphlib.TopologicalSorter(modules).static_order())


def test_the_graph_knows_nothing_native():
    assert not [m for m in SERVER if ".ir" in m and "kernelserve._native" in SERVER[m]]


def test_one_module_reaches_the_sdks_private_parts():
    def users(prefix):
        return {m for m, names in SERVER.items() if any(n.startswith(prefix) for n in names)}

    assert users("kernelserve_client._") == {"kernelserve.wire"}
    assert all(".commands." in m for m in users("kernelserve_client") - {"kernelserve.wire"})
