"""Real clients, each through a loop of at least three tool calls. `Session.run` makes the checks that they share."""

import shutil

import pytest
from PIL import Image

from tests.clients.conftest import HERE, INSTALLED, Step

PROGRAMS = HERE / "programs"
NODE_PROGRAMS = INSTALLED / "node/node_modules/.bin"
TASK = "Do the work."
WEATHER = [Step("weather", {"city": city}, f"Rain in {city}") for city in ("Oslo", "Zürich", "Lima")]
PATCH = '*** Begin Patch\n*** Add File: new.txt\n+a "quoted" é\n*** End Patch'

CODEX_CONFIG = """
model = "{model}"
model_provider = "commutator"
model_context_window = 262144
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.commutator]
name = "commutator"
base_url = "{url}"
"""
# Codex chooses its tools by the model's name. It gives a name that it does not know functions and namespaces, the
# second a custom tool and a search for tools, and the third a custom tool that is declared in the input.
CODEX_STEPS = {
    "m": [
        Step("exec_command", {"cmd": "cat note.txt"}, "a secret word"),
        Step("view_image", {"path": "red.png"}, "image"),
        Step("goals__get_goal", {}, '"goal"'),
    ],
    "gpt-5.5": [
        Step("apply_patch", {"input": PATCH}, "A new.txt"),
        Step("tool_search", {"query": "get_goal"}, "goals__get_goal"),
        Step("goals__get_goal", {}, '"goal"'),
    ],
    "gpt-6-sol": [Step("exec", {"input": f'text("sum " + ({n} + 40))'}, f"sum 4{n}") for n in range(3)],
}


@pytest.fixture
def files(session):
    (session.work / "note.txt").write_text("a secret word\n")
    Image.new("RGB", (32, 32), "red").save(session.work / "red.png")


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("model", CODEX_STEPS)
def test_codex(session, model):
    url = session.serve(CODEX_STEPS[model], model)
    (session.home / ".codex").mkdir()
    (session.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=url))
    session.run(NODE_PROGRAMS / "codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)
    assert "Thought 0." in session.last_prompt
    if model == "gpt-5.5":
        assert (session.work / "new.txt").read_text() == 'a "quoted" é\n'


@pytest.mark.usefixtures("files")
def test_claude_code(session):
    steps = [
        Step("Read", {"file_path": str(session.work / "red.png")}, "image"),
        Step("ToolSearch", {"query": "select:CronList"}, '"name": "CronList"'),
        Step("CronList", {}, "No scheduled jobs"),
        Step("Read", {"file_path": str(session.work / "note.txt")}, "a secret word"),
    ]
    url = session.serve(steps).removesuffix("/v1")
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "m"}
    variables |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "m", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "262144"}
    session.run(NODE_PROGRAMS / "claude", "-p", TASK, "--disallowedTools", "WebSearch", **variables)
    assert "Thought 0." in session.last_prompt


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("library", ["agents", "langchain", "pydantic_ai"])
def test_python_framework(session, library, api):
    run_python(session, library, api)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_litellm(session, api):
    run_python(session, "litellm", api)
    assert "Thought 0." in session.last_prompt


def run_python(session, library, api):
    url = session.serve(WEATHER)
    program = PROGRAMS / f"with_{library}.py"
    session.run(INSTALLED / "python/bin/python", program, api, OPENAI_BASE_URL=url, OPENAI_API_KEY="none")


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_node(session, api):
    url = session.serve(WEATHER)
    # Node looks for packages beside the program.
    shutil.copy(PROGRAMS / "with_node.mjs", session.work)
    (session.work / "node_modules").symlink_to(NODE_PROGRAMS.parent)
    session.run("node", "with_node.mjs", api, OPENAI_BASE_URL=url, OPENAI_API_KEY="none")


def test_java(session):
    session.run("java", PROGRAMS / "WithJava.java", session.serve(WEATHER))
