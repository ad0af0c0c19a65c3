import pytest

from commutator.model.text.detokenizer import Vocabulary, VocabularyTable
from commutator.protocol.messages import unpack_tokens
from tests.frontend.test_tools import TOOLS
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.models import write_framing_folder
from tests.support.stack import HELLO


@pytest.fixture
async def post(stack, tmp_path):
    engine = ScriptedEngine()
    engine.tasks = ("embeddings",)
    await stack.add_worker(spec_for("test", write_framing_folder(tmp_path / "m")), engine)

    async def post(path, **body):
        return (await stack.http.post(path, json=body)).json()

    return post


async def test_a_prompt_makes_the_round_trip(post):
    tokens = [257, *" é".encode(), 258]
    assert await post("/tokenize", prompt=" é") == {
        "count": 5,
        "max_model_len": 1024,
        "tokens": tokens,
        "token_strs": None,
    }
    assert await post("/detokenize", tokens=tokens) == {"prompt": "[CLS] é[SEP]"}
    bare = await post("/tokenize", prompt=" a", add_special_tokens=False, return_token_strs=True)
    assert (bare["tokens"], bare["token_strs"]) == ([32, 97], ["Ġ", "a"])


@pytest.mark.parametrize("length", [0, 140_000])
async def test_a_text_need_not_fit_the_model(post, length):
    found = await post("/tokenize", prompt="a" * length, add_special_tokens=False, return_token_strs=True)
    assert found["count"] == len(found["token_strs"]) == length
    assert await post("/detokenize", tokens=found["tokens"]) == {"prompt": "a" * length}


async def test_messages_get_special_tokens_only_when_asked(post):
    tokens = [*b"user: hello", 256, *b"assistant: "]
    assert (await post("/tokenize", messages=HELLO))["tokens"] == tokens
    assert (await post("/tokenize", messages=HELLO, add_special_tokens=True))["tokens"] == [257, *tokens, 258]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"add_generation_prompt": False}])
async def test_messages_get_the_ids_that_a_chat_would_send(stack, speak, options):
    engine = await speak("ok")
    await stack.chat(extra_body=options)
    response = await stack.http.post("/tokenize", json={"model": "m", "messages": HELLO, **options})
    assert response.json()["tokens"] == unpack_tokens(engine.requests[0].prompt).tolist()


async def test_bad_requests_name_their_cause(post):
    for path, body, cause in [
        ("/tokenize", {}, "either `prompt` or `messages`"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "not both"),
        ("/tokenize", {"prompt": ["a"]}, "`prompt` is not valid"),
        ("/tokenize", {"prompt": "a" * 2_000_001}, "Send it in parts"),
        ("/tokenize", {"messages": HELLO, "chat_template": "x"}, "`chat_template` is not supported"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "does not exist"),
        ("/detokenize", {"tokens": [1 << 40]}, "between 0 and 258"),
        ("/detokenize", {"tokens": [1] * 1_000_001}, "at most 1,000,000 ids"),
        ("/detokenize", {"tokens": [-1]}, "`tokens[0]` is not valid"),
    ]:
        assert cause in (await post(path, **body))["error"]["message"]


async def test_an_engine_that_takes_text_has_no_ids_to_show(stack):
    await stack.add_worker(spec_for("echo_full"))
    for path, body in [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]:
        response = await stack.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "no_tokenizer")


def test_a_tokenizer_that_is_code_is_decoded_from_its_table():
    vocabulary = Vocabulary(VocabularyTable([b"<s>", b"\xc3", b"\xa9"], [0]))
    assert (vocabulary.decode([0, 1, 2]), vocabulary.name_of(0)) == ("<s>é", "<s>")
