"""An engine for `out=pytok` that plays the answers in a folder's `script.json`, and keeps each prompt beside it."""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

MODEL = Path(sys.argv[sys.argv.index("--model-path") + 1])
TOKENIZER = Tokenizer.from_file(str(MODEL / "tokenizer.json"))


async def generate(request):
    prompt = TOKENIZER.decode(request["token_ids"], skip_special_tokens=False)
    with (MODEL / "prompts.jsonl").open("a") as kept:
        kept.write(json.dumps({"text": prompt, "tokens": list(request["token_ids"])}) + "\n")
    # The prompt alone decides, so a client that loses a turn is asked to take it again, and the test sees that.
    script = json.loads((MODEL / "script.json").read_text())
    answer = next(answer for mark, answer in script if mark not in prompt)
    if prompt.rstrip().endswith("<think>"):
        answer = answer.removeprefix("<think>\n")
    for token_id in TOKENIZER.encode(answer).ids:
        yield {"token_ids": [token_id]}
