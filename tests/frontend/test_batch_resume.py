import asyncio
import errno
import json
import logging

import pytest

from commutator.cli.interpret import interpret
from commutator.frontend.local.batch import BatchJob
from commutator.frontend.local.batch_journal import Journal
from commutator.protocol.engine import TokenEngine
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import TokenOutput, unpack_tokens
from tests.support.engines import spec_for
from tests.support.models import write_tiny_folder
from tests.support.waiting import running, until


class Echo(TokenEngine):
    """Answers with the prompt, and holds back the prompt `slow` until it is released."""

    def __init__(self):
        self.asked = []
        self.released = asyncio.Event()

    async def generate(self, request):
        tokens = unpack_tokens(request.prompt).tolist()
        self.asked.append(bytes(tokens).decode())
        if bytes(tokens) == b"slow":
            await self.released.wait()
        yield TokenOutput(tokens, "stop")


class Batch:
    def __init__(self, folder, catalog, engine):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.journal, self.failed = folder / "out.jsonl.journal", folder / "out.failed.jsonl"
        self.catalog, self.engine = catalog, engine

    def write(self, *lines):
        entries = [{"text": line} if isinstance(line, str) else line for line in lines]
        self.input.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    async def run(self, resume=True, model="m"):
        return await BatchJob(self.input, self.output, resume).run(self.catalog, model)

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def answers(self):
        return [result["response"] for result in self.results()]

    async def crash(self):
        """Leaves the files as a kill would, with two answers waiting behind a slow line."""
        self.write("a", "slow", "b", "c")
        async with running(self.run(resume=False)):
            await until(lambda: self.journal.exists() and self.journal.read_bytes().count(b"\n") == 4)
            await until(lambda: "slow" in self.engine.asked)
            files = {path: path.read_bytes() for path in (self.output, self.journal)}
        for path, content in files.items():
            path.write_bytes(content)
        self.engine.asked.clear()
        self.engine.released.set()


@pytest.fixture
async def batch(stack, tmp_path):
    await stack.add_worker(spec_for("test", write_tiny_folder(tmp_path / "m", template=None)), engine := Echo())
    return Batch(tmp_path, stack.catalog, engine)


async def test_answers_behind_a_slow_line_are_not_made_again(batch):
    await batch.crash()
    assert batch.answers() == ["a"]
    with pytest.raises(SetupError, match="pass --resume"):
        await batch.run(resume=False)
    assert (await batch.run(), batch.engine.asked, batch.answers()) == (0, ["slow"], ["a", "slow", "b", "c"])


@pytest.mark.parametrize("cut", [1, 2, 40])
async def test_torn_last_lines_are_made_again(batch, cut):
    await batch.crash()
    for path in (batch.output, batch.journal):
        path.write_bytes(path.read_bytes()[:-cut])
    # The bad line keeps the journal, so that the second run reads what the first wrote over the torn end.
    batch.write("a", "slow", "b", "c", {})
    for _ in range(2):
        assert (await batch.run(), len(batch.engine.asked), batch.answers()) == (1, 2, ["a", "slow", "b", "c"])


async def test_a_record_that_a_power_cut_has_zeroed_is_made_again(batch):
    await batch.crash()
    header, lost, *rest = batch.journal.read_bytes().split(b"\n")
    batch.journal.write_bytes(b"\n".join([header, bytes(len(lost)), *rest]))
    assert (await batch.run(), len(batch.engine.asked), batch.answers()) == (0, 2, ["a", "slow", "b", "c"])


@pytest.mark.parametrize(("lines", "number"), [("a slow B c", 3), ("new a slow b c", 1), ("a slow b", 4)])
async def test_a_change_to_answered_lines_is_refused_and_touches_nothing(batch, lines, number):
    await batch.crash()
    before = batch.output.read_bytes(), batch.journal.read_bytes()
    batch.write(*lines.split())
    with pytest.raises(SetupError, match=f"changed since its line {number} was answered"):
        BatchJob(batch.input, batch.output, resume=True)
    assert (batch.output.read_bytes(), batch.journal.read_bytes()) == before


async def test_unanswered_lines_may_change(batch):
    await batch.crash()
    batch.write("a", "quick", "b", "c", "d")
    assert (await batch.run(), batch.answers()) == (0, ["a", "quick", "b", "c", "d"])


async def test_another_model_a_newer_journal_and_a_missing_one_are_refused(batch):
    await batch.crash()
    with pytest.raises(SetupError, match="answers of 'm', not 'other'"):
        await batch.run(model="other")
    for header, cause in [('{"version": 2}\n', "has version 2"), ("notes\n", "not a batch's journal")]:
        batch.journal.write_text(header)
        with pytest.raises(SetupError, match=cause):
            await batch.run()
    batch.journal.unlink()
    with pytest.raises(SetupError, match="without its journal"):
        await batch.run()
    assert (batch.answers(), batch.journal.exists()) == (["a"], False)


async def test_deleting_the_output_starts_over(batch):
    await batch.crash()
    batch.output.unlink()
    assert (await batch.run(resume=False), len(batch.engine.asked)) == (0, 4)


async def test_a_finished_output_is_left_alone(batch):
    batch.write("a", "b")
    assert [await batch.run(), await batch.run()] == [0, 0]
    assert (len(batch.engine.asked), batch.journal.read_text().count("\n")) == (2, 1)
    batch.write("a", "B")
    with pytest.raises(SetupError, match="finished output of another input"):
        await batch.run()
    assert batch.answers() == ["a", "b"]


async def test_a_second_run_on_one_output_is_refused(batch, tmp_path):
    batch.write("slow")
    (link := tmp_path / "link.jsonl").symlink_to(batch.output)
    made_earlier = BatchJob(batch.input, batch.output)
    async with running(batch.run()) as first:
        await until(lambda: batch.engine.asked)
        with pytest.raises(SetupError, match="Another run is writing"):
            BatchJob(batch.input, link, resume=True)
        with pytest.raises(SetupError, match="Another run is writing"):
            await made_earlier.run(batch.catalog, "m")
        batch.engine.released.set()
        assert await first == 0
    with pytest.raises(SetupError, match="would be overwritten"):
        await made_earlier.run(batch.catalog, "m")


async def test_failed_lines_are_kept_as_they_were_and_can_be_run_again(batch, tmp_path):
    bad = [b'{"text":  "x", "top_p": 9}', b'{"text": "\xe9"}', b'{"url": "/v1/completions", "body": {}}']
    batch.input.write_bytes(b"\n".join([bad[0], b'{"text": "a"}', *bad[1:]]))
    assert (await batch.run(), batch.failed.read_bytes().splitlines()) == (1, bad)
    assert await BatchJob(batch.failed, tmp_path / "again.jsonl").run(batch.catalog, "m") == 1
    assert (tmp_path / "again.failed.jsonl").read_bytes().splitlines() == bad
    with pytest.raises(SetupError, match="would overwrite the input"):
        BatchJob(batch.failed, batch.output, resume=True)
    batch.write("x", "a", "y", "z")
    assert (await batch.run(), batch.answers(), batch.failed.exists()) == (0, ["x", "a", "y", "z"], False)
    assert batch.engine.asked.count("a") == 1


async def test_a_lines_own_fields_are_carried(batch):
    own = {"id": 7, "tags": {"a": [1]}, "line": "Central", "response": "gold", "input_response": "other"}
    batch.write({"text": "a", "max_tokens": 9, **own}, {"url": "/v1/completions", "body": {"prompt": "b"}, **own})
    await batch.run()
    carried = {"id": 7, "tags": {"a": [1]}, "input_line": "Central", "input_input_response": "gold"}
    for number, result in enumerate(batch.results(), 1):
        assert result.items() >= {**carried, "input_response": "other", "line": number}.items()
        assert not result.keys() & {"max_tokens", "url", "body"}


async def test_a_pipe_is_told_of_progress(batch, caplog, monkeypatch):
    monkeypatch.setattr("commutator.frontend.local.batch._CHECKPOINT_S", 0.01)
    caplog.set_level(logging.INFO, "commutator")
    batch.write("slow", "a", {})
    async with running(batch.run()):
        await until(lambda: "1 of 3 lines are answered, and 1 have failed" in caplog.text)


async def test_a_full_disk_ends_the_run_with_the_cause(batch, monkeypatch):
    def append(self, record):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Journal, "append", append)
    batch.write("slow", "a")
    with pytest.raises(SetupError, match="No space left on device"):
        await batch.run()


def test_outputs_that_cannot_be_written_are_refused_before_a_model_loads(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a"}')
    for output, cause in [(tmp_path, "not a regular file"), (tmp_path / "no/out", "No such"), (source, "the input")]:
        with pytest.raises(SetupError, match=cause):
            BatchJob(source, output, resume=True)
    BatchJob(source)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("arguments", ["in=http --resume", "in=stdin --output a", "in=batch:a --output -"])
def test_the_flags_need_a_batch_and_a_file(arguments):
    with pytest.raises(SetupError, match=r"Use in=batch:FILE|needs a file's name"):
        interpret("run", ["out=echo_full", *arguments.split()])
