"""`from_pretrained` with a model on a hub, which is a server on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants
from support.families import lora_config, tiny_model
from support.ranks import on_fresh_ranks, on_ranks
from support.training import assert_same

import stagewise
from stagewise.huggingface import loading

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves `tmp_path / "hub"`, and notes each download's revision and file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = tmp_path / "hub" / self.path.rpartition("/")[2]
            is_there = "/resolve/" in self.path and path.is_file()
            data = path.read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(data)))
            if is_there:
                self.send_header("ETag", hashlib.sha256(data).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            server.downloads.append(tuple(self.path.split("/")[-2:]))
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def using(url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    with (
        mock.patch.multiple(constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_OFFLINE=False),
        mock.patch("huggingface_hub.hf_api.api.endpoint", url),
    ):
        yield


def publish(folder, family="llama"):
    model = tiny_model(family, tie_word_embeddings=False)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.normal_()
    model.save_pretrained(folder / "hub", max_shard_size="20KB")
    return model, json.loads((folder / "hub" / loading.INDEX).read_text())["weight_map"]


def load(url, folder, arguments=None):
    """This rank's state, or its error, and the shards in its own cache."""
    cache = folder / f"cache{dist.get_rank()}"
    arguments = {"partition_method": [3], "model_arguments": {"cache_dir": cache, "token": False}} | (arguments or {})
    try:
        with using(url):
            model = stagewise.from_pretrained("some/model", 2, **arguments)
        result = {
            name: tensor.detach()
            for layer in model.pipeline_stage.layers.values()
            for name, tensor in model.pipeline_stage.state_of(layer).items()
        }
    except stagewise.ConfigError as error:
        result = str(error)
    return result, {path.name for path in cache.glob("*/snapshots/*/*.safetensors")}


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])  # the second has a stored buffer in each block
def test_each_rank_downloads_only_its_own_shards(tmp_path, hub, family):
    model, shard_of = publish(tmp_path, family)
    (first, first_shards), (last, last_shards) = on_ranks(2, load, hub.url, tmp_path)

    assert_same(first | last, model.state_dict())
    on_first = ("model.embed_tokens.", "model.layers.0.", "model.layers.1.")
    assert first_shards == {shard for key, shard in shard_of.items() if key.startswith(on_first)}
    assert last_shards == {shard for key, shard in shard_of.items() if not key.startswith(on_first)}
    assert first_shards - last_shards and last_shards - first_shards
    assert {revision for revision, file in hub.downloads if file.endswith(".safetensors")} == {COMMIT}


def test_pefts_copy_of_a_module_gets_its_stored_buffers(tmp_path, hub):
    model, _ = publish(tmp_path, "deepseek_v3")
    config = lora_config(target_modules=["o_proj"], modules_to_save=["gate"])
    state, _ = on_ranks(2, load, hub.url, tmp_path, {"peft_config": config})[1]
    got = state["base_model.model.model.layers.3.mlp.gate.modules_to_save.default.e_score_correction_bias"]
    assert torch.equal(got, model.model.layers[3].mlp.gate.e_score_correction_bias)


@pytest.mark.parametrize("is_missing", [True, False])
def test_one_ranks_bad_shard_is_an_error_on_all(tmp_path, hub, is_missing):
    shard = tmp_path / "hub" / publish(tmp_path)[1]["model.norm.weight"]
    shard.unlink() if is_missing else shard.write_bytes(shard.read_bytes()[:-1])
    assert all(shard.name in error for error, _ in on_ranks(2, load, hub.url, tmp_path))


def note_progress(url, folder):
    activities = []
    with using(url):
        model, weights = loading.open_pretrained("some/model", None, "float32", {"cache_dir": folder, "token": False})
        weights.on_progress = activities.append
        weights.fill(model.lm_head)
    return set(activities)


def test_a_download_reports_its_progress(tmp_path, hub):
    shard = publish(tmp_path)[1]["lm_head.weight"]
    assert on_ranks(1, note_progress, hub.url, tmp_path / "cache") == [{f"the download of {shard}"}]


def has_joined_at_the_first_download():
    with mock.patch.object(loading, "open_pretrained", side_effect=TimeoutError), pytest.raises(TimeoutError):
        stagewise.from_pretrained("some/model", 1)
    return dist.is_initialized()


def test_the_job_is_joined_before_any_download():
    assert on_fresh_ranks(1, has_joined_at_the_first_download, joined=False)[0].result is True
