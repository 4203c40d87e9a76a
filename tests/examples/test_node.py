import shutil
import subprocess
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"


def test_the_node_example_gets_the_right_products(server, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "node", ignore=lambda *_: ["node_modules"])
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    printed = subprocess.check_output(["node", "client.mjs", server.url], cwd=folder, text=True)
    first, second = printed.splitlines()
    assert "= [14,4] " in first
    assert "= [10,0] " in second and "cache hit" in second
