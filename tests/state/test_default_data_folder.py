"""Variables survive a restart with no flag, and stateless use leaves no trace."""

import shutil

import numpy as np
from numpy.testing import assert_array_equal

from harness import serve
from runtime.support import DATA, constant, ok, out, read, refused, residents, stamp, variable

ONES = np.ones((2, 3), np.float32)
FOLDER, FILE = "kernelserve-data", "variables.safetensors"


def serve_in(folder, *flags):
    return serve(*flags, env={"KERNELSERVE_DATA_DIR": ""}, cwd=folder)


def refusal_of_a_variable(server):
    assert_array_equal(out(server, "relu", {"x": constant(server, ONES)}), ONES)
    message = refused(server.request("PUT", "/v1/tensors/new", ONES), 409, "no_data_dir")["message"]
    assert "--data-dir" in message and "--no-data-dir" in message
    assert "variable" not in {each["kind"] for each in residents(server).values()}
    return message


def test_the_first_variable_takes_the_folder_and_nothing_in_it_is_ever_lost(tmp_path):
    with serve_in(tmp_path) as second:
        with serve_in(tmp_path) as first:
            constant(first, ONES)
            assert not list(tmp_path.iterdir())
            before = stamp(first, variable(first, "a", ONES))
            assert "another server" in refusal_of_a_variable(second)
        variable(second, "b", 2 * ONES)
        assert stamp(second, {"ref": "a"}) == before
        with serve_in(tmp_path) as third:
            assert "another server" in refusal_of_a_variable(third)
        assert third.process.returncode == 0
    with serve_in(tmp_path, "--models", ".") as restarted:
        assert_array_equal(read(restarted, {"ref": "a"}), ONES)
        assert_array_equal(read(restarted, {"ref": "b"}), 2 * ONES)
        assert stamp(restarted, {"ref": "a"}) == before


def test_a_folder_that_cannot_be_used_refuses_variables_until_it_can(tmp_path):
    folder, stored = tmp_path / FOLDER, DATA / "checkpoint_v3" / FILE
    folder.touch()
    with serve_in(tmp_path) as server:
        assert "must be a folder" in refusal_of_a_variable(server)
        folder.unlink()
        folder.mkdir()
        (folder / FILE).write_bytes(stored.read_bytes()[:-1])
        assert "cannot restore the checkpoint" in refusal_of_a_variable(server)
        shutil.copy(stored, folder)
        variable(server, "new", ONES[0])
        assert {"table", "new"} <= residents(server).keys()


def test_a_checkpoint_that_does_not_fit_is_neither_half_restored_nor_overwritten(tmp_path):
    stored = DATA / "checkpoint_v1"
    with serve_in(tmp_path, "--max-store-bytes", 600) as server:
        folder = shutil.copytree(stored, tmp_path / FOLDER)
        assert "max_store_bytes" in refusal_of_a_variable(server)
    assert server.process.returncode == 0
    assert (folder / FILE).read_bytes() == (stored / FILE).read_bytes()


def test_no_data_dir_writes_nothing_whatever_the_environment_says(tmp_path):
    with serve("--no-data-dir", env={"KERNELSERVE_DATA_DIR": "data"}, cwd=tmp_path) as server:
        ok(server.request("PUT", "/v1/tensors/a", ONES))
    assert not list(tmp_path.iterdir())
