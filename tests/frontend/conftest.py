import pytest

from commutator.protocol.messages import TokenOutput, unpack_tokens
from tests.model.test_real_templates import TEMPLATES
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.models import write_tiny_folder

# Special tokens, so that every test also shows that parsers see them and clients do not.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Speaker(ScriptedEngine):
    """Gives each request the next of its answers, one token at a time."""

    def __init__(self, tokenizer, answers):
        super().__init__()
        self._tokenizer = tokenizer
        self._answers = list(answers)

    async def generate(self, request):
        answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        self.script = [
            step
            for part in (answer if isinstance(answer, tuple) else [answer])
            for step in (
                [TokenOutput([i]) for i in self._tokenizer.encode(part).ids] if isinstance(part, str) else [part]
            )
        ]
        async for output in super().generate(request):
            yield output

    @property
    def prompt(self):
        return self._tokenizer.decode(unpack_tokens(self.requests[-1].prompt).tolist(), skip_special_tokens=False)


@pytest.fixture
def speak(stack, tmp_path):
    async def speak(*answers, template="qwen3", special=MARKERS, **fields):
        source = TEMPLATES.get(template, template)
        folder = write_tiny_folder(tmp_path / "m", template=source, special=special, max_position_embeddings=8192)
        spec = spec_for("test", folder, **fields)
        engine = Speaker(spec.folder.tokenizer, answers)
        await stack.add_worker(spec, engine)
        return engine

    return speak
