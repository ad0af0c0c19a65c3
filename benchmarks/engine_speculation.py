"""The built-in engine with and without speculative decoding: two servers, in turns, through HTTP.

The exit status is 1 if their answers differ, or if the model did not repeat as much or as little as a task intends.
"""

import argparse
import itertools
import json
import math
import re
import shlex
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from deployments import in_turns, our_server, print_table
from light_client import post, send_together
from model_files import SMOLLM2, download

from commutator.engines.spec import positive_int

PASSAGES = [
    "The ferry leaves the harbor at seven each morning and reaches the island two hours later. In winter it carries "
    "mail, flour and fuel for the forty families who live there. The captain has made the crossing for thirty years, "
    "and says that he has never seen the same sea twice. When fog comes down, he slows the engine and listens for the "
    "bell on the northern rocks.",
    "Bread needs only flour, water, salt and time. The baker mixes the dough in the evening and leaves it in a cold "
    "room overnight. Before dawn she divides it, shapes each loaf by hand, and lets it rise once more under a cloth. "
    "Steam in the oven keeps the crust soft for the first ten minutes, so that the loaf can grow before it turns "
    "brown and hard.",
    "The library moved to its new building last spring. Volunteers packed twelve thousand books into numbered boxes "
    "and carried them across the square. Only one box was lost, and it turned up a month later behind the stage of "
    "the town hall. The reading room now faces the river, and stays open until nine on every day of the week except "
    "Sunday.",
    "A glacier forms where more snow falls in winter than melts in summer. Over many years the lower layers are "
    "pressed into ice, which begins to creep downhill under its own weight. It picks up stones along the way and "
    "grinds them against the valley floor. When the climate warms, the ice retreats and leaves behind long ridges of "
    "gravel and small blue lakes.",
]
TOPICS = ["Rome", "jazz", "tea", "chess", "paper", "Egypt", "the piano", "glass", "Venice", "coffee", "radio"]
TEMPERATURES = {"greedy": 0, "sampled": 0.5}
NGRAM = 3


@dataclass(frozen=True)
class Task:
    prompts: list
    chat: bool
    new_tokens: int
    # The share of the answers' 3-grams that may have occurred before.
    least_repeated: float
    most_repeated: float
    rounds: int

    def request(self, prompt, **fields):
        if self.chat:
            return post("/v1/chat/completions", messages=[{"role": "user", "content": prompt}], **fields)
        return post("/v1/completions", prompt=prompt, **fields)


# Asked in a chat, so small a model often comments on the text instead. It does go on with a copy that has begun.
COPIES = [f"{text}\n\nThe same text again, word for word:\n\n{' '.join(text.split()[:3])}" for text in PASSAGES]
QUESTIONS = [f"Describe the history of {topic}." for topic in TOPICS]
TASKS = {
    "copying": Task(COPIES, chat=False, new_tokens=64, least_repeated=0.8, most_repeated=1, rounds=12),
    # A small model soon starts to repeat itself, so these answers are short.
    "no-repeats": Task(QUESTIONS, chat=True, new_tokens=48, least_repeated=0, most_repeated=0.1, rounds=40),
}


@dataclass(frozen=True)
class Turn:
    answers: list
    tokens_per_s: float
    # From each stream's first token on.
    decoding_tokens_per_s: float


@dataclass
class Comparison:
    task: str
    streams: int
    sampling: str
    # For each round: the prompts, the turn without speculation, and the turn with it.
    rounds: list = field(default_factory=list)

    def play(self, ports, number):
        task = TASKS[self.task]
        prompts = [task.prompts[(number * self.streams + stream) % len(task.prompts)] for stream in range(self.streams)]
        requests = [
            task.request(
                prompt,
                max_tokens=task.new_tokens,
                temperature=TEMPERATURES[self.sampling],
                seed=number * self.streams + stream,
                # Prompts recur, and must not be found in the prefix cache.
                cache_salt=f"{self.task} {self.streams} {self.sampling} {number} {stream}",
            )
            for stream, prompt in enumerate(prompts)
        ]
        turns = {port: take_turn(port, requests) for port in in_turns(ports, number)}
        return prompts, *(turns[port] for port in ports)

    def answers(self):
        for prompts, plain, speculative in self.rounds:
            yield from zip(prompts, plain.answers, speculative.answers, strict=True)

    def ratio(self, rate):
        """The geometric mean of the rounds' ratios, with its 95% confidence interval."""
        logs = [math.log(getattr(speculative, rate) / getattr(plain, rate)) for _, plain, speculative in self.rounds]
        mean = math.exp(statistics.mean(logs))
        if len(logs) < 4:
            return f"{mean:.3f}"
        # Within 2% of Student's t from three degrees of freedom on.
        t = 1.96 + 2.4 / (len(logs) - 2)
        return f"{mean:.3f} ± {mean * t * statistics.stdev(logs) / math.sqrt(len(logs)):.3f}"


def take_turn(port, requests):
    # The threads of the server whose turn has ended spin for a moment before they sleep.
    time.sleep(0.1)
    responses = send_together(port, requests)
    counts = [response.usage("completion") for response in responses]
    assert not any(response.usage("cached") for response in responses)
    start_s, end_s = min(one.sent_s for one in responses), max(one.read_s[-1] for one in responses)
    # Our response starts with its first token.
    decoding_s = statistics.mean(one.read_s[-1] - one.read_s[0] for one in responses)
    return Turn(
        list(map(text_of, responses)), sum(counts) / (end_s - start_s), (sum(counts) - len(counts)) / decoding_s
    )


def text_of(response):
    events = [json.loads(line[6:]) for line in response.body.split(b"\n") if line.startswith(b"data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


def repeats(prompt, answer):
    """For each word or mark of the answer, whether the 3-gram that it ends has occurred before."""
    before, after = (re.findall(r"\w+|\S", text) for text in (prompt, answer))
    words = before + after
    ngrams = [tuple(words[max(0, end - NGRAM) : end]) for end in range(1, len(words) + 1)]
    return [ngrams[place] in ngrams[:place] for place in range(len(before), len(words))]


def report(comparisons):
    rows, faults = [], []
    for one in comparisons:
        task, answers = TASKS[one.task], list(one.answers())
        label = [one.task, str(one.streams), one.sampling]
        repeated = statistics.mean(each for prompt, plain, _ in answers for each in repeats(prompt, plain))
        if not task.least_repeated <= repeated <= task.most_repeated:
            faults.append(f"{', '.join(label)}: {repeated:.0%} of 3-grams repeat, so this did not measure that task.")
        unequal = [(plain, speculative) for _, plain, speculative in answers if plain != speculative]
        faults += [f"{', '.join(label)}: answers differ, such as\n  {a!r}\n  {b!r}" for a, b in unequal[:1]]
        _, *sides = zip(*one.rounds, strict=True)
        rates = [f"{statistics.median(turn.tokens_per_s for turn in side):.1f}" for side in sides]
        ratios = [one.ratio("tokens_per_s"), one.ratio("decoding_tokens_per_s")]
        rows.append([*label, f"{repeated:.0%}", *rates, *ratios, f"{len(answers) - len(unequal)} of {len(answers)}"])
    columns = ["Tokens/s without", "With", "Ratio", "After the first token", "Equal answers"]
    print_table(["Task", "Streams", "Sampling", "Repeated 3-grams", *columns], rows)
    if faults:
        raise SystemExit("\n".join(faults))


def main(flags):
    if not (model := download(flags.model)):
        raise SystemExit("Random weights cannot copy. Name a chat model with --model.")
    comparisons = [Comparison(*each) for each in itertools.product(flags.task, flags.streams, flags.sampling)]
    common = [model.folder, "--dtype", flags.dtype, "--", *flags.engine_arguments]
    print(f"{model.name}, against `{shlex.join(flags.baseline)}`. Intervals are at 95% confidence.")
    # Where a process's memory happens to lie changes its speed a little, so the rounds are spread over several starts.
    for start in range(flags.starts):
        print(f"Start {start + 1} of {flags.starts}.", flush=True)
        with ExitStack() as servers:
            ports = [servers.enter_context(our_server(*common, *own)).port for own in (flags.baseline, [])]
            for one in comparisons:
                rounds = flags.rounds or TASKS[one.task].rounds
                # The first is not counted, as it warms the servers up.
                one.play(ports, rounds)
                numbers = range(rounds * start // flags.starts, rounds * (start + 1) // flags.starts)
                one.rounds += [one.play(ports, number) for number in numbers]
    report(comparisons)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--task", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--streams", nargs="+", type=positive_int, default=[1, 4])
    parser.add_argument("--sampling", nargs="+", choices=list(TEMPERATURES), default=list(TEMPERATURES))
    by_task = ", ".join(f"{task.rounds} for {name}" for name, task in TASKS.items())
    parser.add_argument("--rounds", type=positive_int, help=f"(default: {by_task})")
    parser.add_argument("--starts", type=positive_int, default=2, help="times that the servers are started")
    engine_flags = {"type": shlex.split, "metavar": "FLAGS"}
    parser.add_argument("--engine-arguments", default="", help="for both servers, after an equals sign", **engine_flags)
    parser.add_argument(
        "--baseline",
        default="--no-speculation",
        help="for the first server. With `--baseline=` both are alike, which shows the noise",
        **engine_flags,
    )
    main(parser.parse_args())
