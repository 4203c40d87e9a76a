"""Where a text model comes from: its files and flags, a reload, and the Hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from numpy.testing import assert_allclose

import text_models
from harness import serve
from kernelserve.errors import StartupError
from kernelserve.formats import hub
from kernelserve.formats.folder import read_model
from kernelserve.formats.layout import Root, Source
from kernelserve.formats.text import TextFiles
from kernelserve_client import Program
from text_models import WORDS, hidden, write

COMMIT = "c" * 40


def assert_embeds(server, model, ids, pool=lambda states: states.mean(0)):
    reply = server.request("POST", "/v1/embeddings", {"model": model, "input": "cat"})
    assert reply.status == 200, reply.body
    wanted = pool(hidden(ids))
    assert_allclose(reply.body["data"][0]["embedding"], wanted / np.linalg.norm(wanted), atol=1e-5)


def test_flags_fill_in_options_and_a_reload_brings_the_tokenizer(tmp_path):
    own = text_models.pooled(tmp_path / "own")
    write(own, "model.json", {"format_version": 2, "precision": "float32"})
    bare = text_models.encoder(tmp_path / "bare" / "3")
    (bare / "tokenizer.json").rename(tmp_path / "held")
    with serve("--models", tmp_path, "--pooling", "cls", "--precision", "int8") as server:

        def described(name):
            return server.request("GET", f"/v1/models/{name}").body

        assert "text" not in described("bare") and "precision" not in described("own")
        (tmp_path / "held").rename(bare.parent / "tokenizer.json")
        assert server.request("POST", "/v1/reload").body["loaded"] == ["bare"]
        assert (described("bare")["pooling"], described("bare")["precision"]) == ("cls", "int8")

        assert_embeds(server, "own", [2, 5, 3])
        revision = described("own")["revision"]
        text_models.word_tokenizer(WORDS[::-1]).save(str(own / "tokenizer.json"))
        assert server.request("POST", "/v1/reload").body["loaded"] == ["own"]
        assert described("own")["revision"] != revision
        assert_embeds(server, "own", [2, 14, 3])

        (own / "tokenizer.json").write_text("{")
        assert "tokenizer.json" in server.request("POST", "/v1/reload").body["error"]["message"]
        assert_embeds(server, "own", [2, 14, 3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_read_the_same(tmp_path, encoding):
    write(text_models.chatting(tmp_path), "1_Pooling/config.json", {"pooling_mode": "cls"})
    files = TextFiles(Source(tmp_path), None)
    clean = files.read(None, None, generates=True)
    for path in [*tmp_path.rglob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert clean.chat and clean.pooling == "cls"
    assert files.read(None, None, generates=True).digest == clean.digest


def test_a_saved_program_keeps_its_pooling(tmp_path):
    p = Program()
    p.output(y=p.input("x", "float32", [2]) * 2)
    p.save(tmp_path, pooling="last")
    p.save(tmp_path)
    assert read_model(Source(tmp_path)).options.pooling == "last"
    with pytest.raises(ValueError, match="pooling must be one of"):
        p.save(tmp_path, pooling="max")


def test_a_folder_with_no_onnx_file_gets_the_command_that_exports_one(tmp_path):
    (text_models.pooled(folder := tmp_path / "bert") / "model.onnx").rename(
        folder / "model.safetensors"
    )
    for root in folder, tmp_path:
        (source,) = Root(root).models().values()
        with pytest.raises(StartupError, match=f"optimum-cli export onnx --model {folder} ") as no:
            read_model(source)
        # Optimum cannot export without ONNX Runtime, nor share the server's huggingface-hub.
        no.match(r"another virtual environment.*pip install 'optimum-onnx\[onnxruntime\]'")


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `server.root` as a repository of the owner `me`."""

    def do_GET(self):
        _, name, *rest = unquote(urlsplit(self.path).path).partition("/me")[2].split("/")
        folder, headers = self.server.root / name, {"X-Repo-Commit": COMMIT}
        paths = [each for each in folder.rglob("*") if each.is_file()]
        files = {str(each.relative_to(folder)): each.read_bytes() for each in paths}
        hashes = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if not files:
            body, headers = b"{}", {"X-Error-Code": "RepoNotFound"}
        elif rest[:1] == ["resolve"]:
            body, headers["ETag"] = files[path := "/".join(rest[2:])], hashes[path]
            self.server.fetched += [path] * (self.command == "GET")
        elif rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": p, "size": len(files[p]), "oid": hashes[p]} for p in files
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": f"me/{name}", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200 if files else 404)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", []
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def check(model, env):
    command = [sys.executable, "-m", "kernelserve", "check", model]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_model_on_the_hub_is_fetched_once_and_served_by_its_name(mock_hub):
    folder = text_models.encoder(mock_hub.root / "tiny-v2")
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    for unwanted in "model.safetensors", "onnx/model_fp16.onnx", "README.md":
        (folder / unwanted).write_text(unwanted)
    with serve("--models", "hf://me/tiny-v2", "--pooling", "mean", env=mock_hub.env) as server:
        assert_embeds(server, "tiny-v2", [2, 5, 3])
        assert "100%" in server.log()
    needed = ["config.json", "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(mock_hub.fetched) == needed
    offline = check("hf://me/tiny-v2", mock_hub.env | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout.startswith("tiny-v2: revision"), offline.stderr
    assert "text: up to 24 tokens" in offline.stdout


def test_a_repository_that_cannot_be_served_says_why(mock_hub):
    write(mock_hub.root / "torch", "config.json", {})
    assert (
        "optimum-cli export onnx --model me/torch " in check("hf://me/torch", mock_hub.env).stderr
    )
    assert "hf://me/absent was not found" in check("hf://me/absent", mock_hub.env).stderr
    assert not mock_hub.fetched


def test_the_files_of_an_encoder_decoder_are_chosen():
    names = "decoder_model_merged", "encoder_model", "decoder_model", "encoder_model_quantized"
    listed = [f"onnx/{name}.onnx" for name in names]
    assert hub._graphs("me/t5", listed, None) == listed[:2]
    with pytest.raises(StartupError, match="2 other ONNX files"):
        hub._graphs("me/t5", listed[2:], None)
