from importlib.metadata import EntryPoint, EntryPoints

import pytest

from commutator.cli.interpret import interpret
from commutator.engines.common.arguments import Arguments, Style
from commutator.engines.vllm import rust_frontend
from commutator.engines.vllm.options import default_arguments, default_environment
from commutator.protocol.errors import SetupError
from tests.support.engines import spec_for


@pytest.mark.parametrize("given", ["--tensor-parallel-size 4", "--tensor_parallel_size=4", "-tp 4"])
def test_a_users_argument_replaces_ours_however_it_is_spelled(tiny, given):
    arguments = Arguments(given.split())
    words = arguments.over(default_arguments(spec_for("vllm", tiny, gpus=2, context_length=99), arguments))
    assert "2" not in words
    assert words[:2] == ["--max-model-len", "99"]
    assert arguments.number("tensor-parallel-size|tp") == 4


def test_values_become_flags():
    options = {"a_b": True, "c": False, "d": None, "e": [1, "x"], "f": {"k": True}, "g": "two words"}
    rest = ["--e", "1", "x", "--f", '{"k": true}', "--g", "two words"]
    assert Arguments([]).over(options) == ["--a-b", *rest]
    assert Arguments([]).over(options, Style.NEGATING) == ["--a-b", "--no-c", *rest]
    assert Arguments(["--no-c", "--f.k", "0"]).over({"a-b": 1, "c": True, "f": {}}, Style.UNDERSCORES)[:3] == [
        "--a_b", "1", "--no-c",
    ]  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_the_file_is_read_as_people_save_it_and_the_command_line_wins(tmp_path, encoding):
    path = tmp_path / "engine.json"
    path.write_bytes('\r\n{\r\n"max_num_seqs": 8.0, "seed": 1, "name": "é"}\r\n\r\n'.encode(encoding))
    config = interpret("serve", ["out=vllm", "m", "--extra-engine-args", str(path), "--", "--seed", "2"])
    assert config.output.spec.arguments == ("--max-num-seqs", "8", "--name", "é", "--seed", "2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1,\n}', r"line \d, column"),
        (b"[1]", "does not hold an object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        ('{"a": 1}'.encode("utf-16-le"), "Save it as UTF-8"),
        (b'{"a": "\\u0000"}', "NUL"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "engine.json").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        interpret("serve", ["out=vllm", "m", "--extra-engine-args", str(tmp_path / "engine.json")])


def test_vllm_stays_on_loopback_unless_it_spans_machines_or_the_user_chose(monkeypatch):
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    assert default_environment(Arguments([]))["VLLM_HOST_IP"] == "127.0.0.1"
    assert "VLLM_HOST_IP" not in default_environment(Arguments(["--nnodes", "2"]))
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    assert "VLLM_HOST_IP" not in default_environment(Arguments([]))


@pytest.mark.parametrize(("exported", "expected"), [(None, "chip,chip_ops,resolver"), ("", ""), ("omni", "omni")])
async def test_vllm_rs_gets_an_allowlist_unless_the_user_has_one(
    monkeypatch, tmp_path, tiny, caplog, exported, expected
):
    installed = [
        EntryPoint("resolver", "vllm.plugins.lora:register", "vllm.general_plugins"),
        EntryPoint("chip", "vllm_chip:register", "vllm.platform_plugins"),
        EntryPoint("chip_ops", "vllm_chip.ops:register", "vllm.general_plugins"),
        EntryPoint("omni", "vllm_omni:register", "vllm.general_plugins"),
    ]
    monkeypatch.setattr(rust_frontend, "entry_points", lambda: EntryPoints(installed))
    program = tmp_path / "vllm-rs"
    program.write_text('#!/bin/sh\necho "Error: plugins are [${VLLM_PLUGINS-unset}]"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if exported is not None:
        monkeypatch.setenv("VLLM_PLUGINS", exported)
    spec = spec_for("vllm-rs", tiny)
    rust_frontend.prepare(spec)
    engine = rust_frontend.load(spec)
    with pytest.raises(SetupError, match=rf"plugins are \[{expected}\]"):
        await engine.start()
    await engine.close()
    assert rust_frontend.os.environ.get("VLLM_PLUGINS") == exported
    assert ("without these vLLM plugins" in caplog.text and "omni" in caplog.text) == (exported is None)
