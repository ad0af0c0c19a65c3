"""From one choice's tokens to its text. This runs for every token."""

from array import array

from commutator.model.text.detokenizer import Detokenizer, Vocabulary
from commutator.model.text.stops import StopFinder
from commutator.pipeline.generation import Delta, Sink, TokenLogprob, TokenLogprobs
from commutator.protocol.messages import Logprobs, Stopping, TokenOutput

# JSON has no infinity. This is what OpenAI sends for an impossible token.
_LOWEST_LOGPROB = -9999.0


class ChoiceDecoder:
    """Applies every stopping rule itself, so that an engine which misses one is still stopped."""

    __slots__ = (
        "_detokenizer", "_ending_ids", "_index", "_max_tokens", "_min_tokens", "_sink", "_stops", "_vocabulary",
        "cached_tokens", "finished", "token_ids",
    )  # fmt: skip

    def __init__(self, index: int, stopping: Stopping, vocabulary: Vocabulary, sink: Sink) -> None:
        self._sink = sink
        self._index = index
        self._min_tokens = stopping.min_tokens
        self._max_tokens = stopping.max_tokens
        self._vocabulary = vocabulary
        self._ending_ids = stopping.ending_ids()
        self._detokenizer = Detokenizer(vocabulary)
        self._stops = StopFinder(stopping.stop_strings) if stopping.stop_strings else None
        self.token_ids = array("I")
        self.cached_tokens: int | None = None
        self.finished = False

    def push(self, output: TokenOutput) -> bool:
        """False when the choice has finished, or the sink wants a pause."""
        token_ids = self.token_ids
        # A resumed request reports its cache hit again, but usage tells of the first.
        if output.cached_tokens is not None and self.cached_tokens is None:
            self.cached_tokens = output.cached_tokens
        stops = self._stops
        reason = output.finish_reason
        text = ""
        shown = 0
        for token_id in output.token_ids:
            token_ids.append(token_id)
            may_stop = len(token_ids) > self._min_tokens
            if may_stop and token_id in self._ending_ids:
                reason = "stop"
                break
            shown += 1
            if stops and may_stop:
                text += stops.push(self._detokenizer.push(token_id))
                if stops.found:
                    reason = "stop"
                    break
            else:
                text += self._detokenizer.push(token_id)
            if len(token_ids) >= self._max_tokens:
                reason = "length"
                break
        delta = Delta(self._index, text, reason)
        if reason:
            self.finished = True
            delta.stop = stops.found if stops else None
            if not delta.stop:
                delta.text += (stops.flush() if stops else "") + self._detokenizer.flush()
        if output.logprobs and shown:
            delta.logprobs = list(map(self._describe, output.token_ids[:shown], output.logprobs))
        elif not text and not reason:
            return True
        return self._sink.put(delta) and not reason

    def _describe(self, token_id: int, logprobs: Logprobs) -> TokenLogprobs:
        chosen = self._chance(token_id, logprobs.chosen)
        return TokenLogprobs(chosen.token, chosen.logprob, chosen.bytes, [self._chance(*top) for top in logprobs.top])

    def _chance(self, token_id: int, logprob: float) -> TokenLogprob:
        raw = self._vocabulary.bytes_of(token_id)
        return TokenLogprob(raw.decode(errors="replace"), max(_LOWEST_LOGPROB, logprob), list(raw))
