import hashlib
import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from commutator.engines.registry import load_engine, weights_of
from commutator.model import weights
from commutator.model.source import ModelSource
from commutator.model.weights import weights_digest
from commutator.worker.details import describe
from tests.support.engines import spec_for

CONTENT = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def folder_with(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return ModelSource.find(str(path))


def forbid_reading(monkeypatch):
    """As in a new process, which remembers only what is on disk."""
    weights._remembered_digest.cache_clear()
    monkeypatch.setattr(weights, "hashlib", None)


def test_workers_whose_samples_agree_still_say_that_their_weights_differ(tmp_path, tiny):
    def details(name, content):
        folder = Path(shutil.copytree(tiny.folder, tmp_path / name))
        spec = spec_for("sim", folder_with(folder, {"model.safetensors": content} if content else {}))
        return describe(load_engine(spec), spec, 16, encodes=False)

    base, copy, tuned = details("a", CONTENT), details("b", CONTENT), details("c", CONTENT[:-1] + b"x")
    assert base.weights == copy.weights != tuned.weights
    # The first release makes this text too, and pairs up by it.
    sample = hashlib.sha256(CONTENT[:4096] * 64).hexdigest()[:16]
    assert base.kv_format == tuned.kv_format == f"m {sample} sim in blocks of 16"
    assert base.card == tuned.card
    assert "weights" not in msgspec.to_builtins(details("d", None))


def test_the_hubs_cache_is_not_read_and_equals_a_copy(tmp_path, monkeypatch):
    expected = weights_digest(folder_with(tmp_path / "copy", {"model.safetensors": CONTENT, "pytorch_model.bin": b"x"}))
    blob = hashlib.sha256(CONTENT).hexdigest()
    folder_with(tmp_path / "blobs", {blob: CONTENT})
    (snapshot := tmp_path / "snapshots" / "commit").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob}")
    forbid_reading(monkeypatch)
    assert weights_digest(ModelSource.find(str(snapshot))) == expected is not None


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    source = folder_with(tmp_path / "m", {"model.safetensors": CONTENT})
    first = weights_digest(source)
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        assert weights_digest(source) == first is not None
    folder_with(tmp_path / "m", {"model.safetensors": CONTENT[::-1]})
    os.utime(tmp_path / "m" / "model.safetensors", (1, 1))
    assert weights_digest(source) not in (first, None)


def test_every_part_counts_and_a_missing_one_leaves_the_weights_unknown(tmp_path):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()
    source = folder_with(tmp_path / "m", {"model.safetensors.index.json": index, "model-1.safetensors": b"a"})
    digests = [weights_digest(source)]
    for files in ({"model-2.safetensors": b"b"}, {"model-2.safetensors": b"cc"}, {"2_Dense/model.safetensors": b"d"}):
        digests.append(weights_digest(folder_with(tmp_path / "m", files)))
    assert digests[0] is None
    assert len(set(digests)) == 4


def test_a_gguf_counts_its_own_parts_only(tmp_path):
    folder_with(tmp_path, {"a-00001-of-00002.gguf": b"1", "a-00002-of-00002.gguf": b"2"})
    source = ModelSource.find(str(tmp_path / "a-00001-of-00002.gguf"))
    first = weights_digest(source)
    folder_with(tmp_path, {"b.gguf": b"3", "model.safetensors": b"4"})
    assert weights_digest(source) == first
    folder_with(tmp_path, {"a-00002-of-00002.gguf": b"22"})
    assert weights_digest(source) != first


def test_quantization_changes_the_weights_and_a_remote_servers_are_unknown(tmp_path):
    source = folder_with(tmp_path / "m", {"model.safetensors": CONTENT})
    plain = weights_of(spec_for("torch", source))
    assert weights_of(spec_for("vllm", source, "--max-num-seqs", 4)) == plain
    assert weights_of(spec_for("torch", source, "--quantization", "int8")).startswith(f"{plain} ")
    assert weights_of(spec_for("grpc", source, target="grpc://127.0.0.1:1")) is None
