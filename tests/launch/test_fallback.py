"""Which engine a command gets when it names none."""

import sys

import pytest

from commutator.cli.check import check
from commutator.cli.interpret import interpret
from commutator.engines.registry import ENGINES
from commutator.launch.processes.lifecycle import Signals
from commutator.launch.workers.fallback import local_workers
from commutator.protocol.errors import CannotRun, SetupError
from tests.support.gguf_models import write_gguf
from tests.support.models import write_random_model, write_tiny_folder


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """At first no other project's engine is installed. Workers are prepared here, and never started."""
    (programs := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    modules = set()
    monkeypatch.setattr("commutator.engines.registry._has_module", modules.__contains__)

    def install(*names):
        for name in names:
            modules.update(ENGINES[name].needs[1:])
            if name == "llamacpp":
                (programs / "llama-server").touch(0o755)

    return install


@pytest.fixture
def engine_for(caplog):
    def engine_for(*arguments):
        config = interpret("serve", list(map(str, arguments)))
        with caplog.at_level("INFO"):
            local_workers(config, config.output, Signals())
        return caplog.messages[-1].rpartition("out=")[2].rstrip(".")

    return engine_for


@pytest.fixture
def mamba(tmp_path):
    folder = write_tiny_folder(tmp_path / "snake", model_type="mamba")
    (folder / "model.safetensors").touch()
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def gguf_file(llama, tmp_path):
    return write_gguf(llama, tmp_path / "small.gguf", "Q8_0")


def rewritten(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


def test_a_model_that_the_built_in_engine_runs_stays_there(install, engine_for, llama):
    install("vllm")
    assert engine_for(llama) == "torch"


def test_a_gguf_goes_to_llamacpp_only_where_that_is_installed(install, engine_for, gguf_file):
    assert engine_for(gguf_file) == "torch"
    install("llamacpp")
    assert (engine_for(gguf_file), engine_for(gguf_file, "out=torch")) == ("llamacpp", "torch")
    assert interpret("serve", ["a.GGUF"]).output.spec.kind == "llamacpp"
    with pytest.raises(SetupError, match="out=vllm cannot read a GGUF"):
        engine_for(gguf_file, "out=vllm")


def test_a_refused_model_goes_to_the_first_installed_engine_and_the_log_says_why(install, engine_for, mamba, caplog):
    for name in ("mistralrs", "sglang", "vllm"):
        install(name)
        assert engine_for(mamba) == name
        assert caplog.messages[-2].startswith("The built-in engine cannot run snake: its architecture is 'mamba'")
        assert caplog.messages[-2].endswith(f"Using out={name} instead.")


def test_an_engine_that_was_named_is_not_replaced(install, engine_for, mamba):
    install("vllm")
    with pytest.raises(CannotRun, match="Use out=vllm"):
        engine_for(mamba, "out=torch")


def test_with_no_other_engine_the_message_gives_the_install_command(engine_for, mamba):
    with pytest.raises(SetupError, match=r"(?s)'mamba'.*pip install \"\.\[vllm\]\""):
        engine_for(mamba)


@pytest.mark.parametrize(
    ("old", "new", "reason"), [(b"llama", b"mamba", "architecture is 'mamba'"), (b"gpt-2", b"novel", "tokenizer")]
)
def test_a_refused_gguf_goes_to_an_engine_that_reads_it(install, engine_for, gguf_file, old, new, reason):
    path = rewritten(gguf_file, old, new)
    install("vllm")
    with pytest.raises(SetupError, match=rf"(?s){reason}.*brew install llama\.cpp"):
        engine_for(path)
    install("mistralrs")
    assert engine_for(path) == "mistralrs"


@pytest.mark.parametrize(
    ("name", "flags", "obstacle"),
    [
        ("mistralrs", "--prefill-workers 1", "cannot split prefill"),
        ("vllm", "--discovery memory", "within one process"),
        ("vllm", "-- --device cpu", "Leave them out, or pass out=vllm"),
    ],
)
def test_an_engine_that_would_refuse_the_flags_is_not_started(install, engine_for, mamba, name, flags, obstacle):
    install(name)
    with pytest.raises(SetupError, match=f"out={name} is installed, but does not fit this command.*{obstacle}"):
        engine_for(mamba, *flags.split())


def test_a_fallback_keeps_the_flags_of_the_command():
    arguments = ["m", "--workers", "2", "--dtype", "float16"]
    fallback = interpret("serve", arguments).output.fallbacks["vllm"]
    assert fallback == interpret("serve", [*arguments, "out=vllm"]).output


def test_check_says_which_engines_run_a_gguf(gguf_file, capsys):
    assert check([str(gguf_file)]) == 0
    assert "out=llamacpp or out=torch" in capsys.readouterr().out
    assert check([str(rewritten(gguf_file, b"llama", b"mamba"))]) == 0
    assert "not the built-in one, because its architecture is 'mamba'" in capsys.readouterr().out
