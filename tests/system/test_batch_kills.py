import json
import signal

from tests.support.waiting import wait_for

LINES = 10_000
# It never answers the first line or those from a limit on, until the limit is lifted. An answer names its run's limit.
ENGINE = """
import asyncio, pathlib
limit = int(pathlib.Path(__file__).with_name("limit").read_text())

async def generate(request):
    number = int(request["messages"][-1]["content"])
    if limit and not 0 < number < limit:
        await asyncio.Event().wait()
    yield {"choices": [{"delta": {"content": f"{number} {limit}"}}]}
"""


def test_a_batch_that_is_killed_three_times_answers_each_line_once(start, run, tmp_path):
    source, output, journal = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "out.jsonl.journal"
    source.write_text("".join(json.dumps({"id": number, "text": str(number)}) + "\n" for number in range(LINES)))
    (tmp_path / "engine.py").write_text(ENGINE)
    arguments = ("run", f"in=batch:{source}", f"out=pystr:{tmp_path}/engine.py", "--output", output, "--resume")

    def recorded():
        return journal.read_bytes().split(b"\n")[1:-1] if journal.exists() else []

    kept = {}
    for limit in (3000, 6000, 9000):
        (tmp_path / "limit").write_text(str(limit))
        command = start(*arguments)
        # The kill usually comes while answers are still being written.
        wait_for(lambda: len(recorded()) > limit - 1000 or command.process.poll() is not None)  # noqa: B023
        command.process.kill()
        assert command.process.wait() == -signal.SIGKILL, command.log
        results = [json.loads(record)["result"] for record in recorded()]
        assert len(results) == len({result["id"] for result in results})
        kept = {result["id"]: result for result in results} | kept

    (tmp_path / "limit").write_text("0")
    last = run(*arguments)
    assert last.returncode == 0, last.stderr
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(one["id"], one["line"], int(one["response"].split()[0])) for one in results] == [
        (number, number + 1, number) for number in range(LINES)
    ]
    assert {one["id"]: one for one in results if not one["response"].endswith(" 0")} == kept
