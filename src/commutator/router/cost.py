"""The `kv` rule."""

from commutator.router.load import Load

# A token computed again also evicts someone else's, so it costs more than its own time.
_RECOMPUTE_WEIGHT = 4
# The prefill tokens that a request's decoding is taken to be worth; its true length is not known in advance.
_DECODE_TOKENS = 512
# Keeps one or two requests in flight from outweighing a cached prefix.
_BASE_REQUESTS = 4


def kv_cost(load: Load, new_tokens: int) -> int:
    """Tokens of work until this request is done there, times the requests that share in the delay."""
    return (load.queued_tokens + _RECOMPUTE_WEIGHT * new_tokens + _DECODE_TOKENS) * (load.requests + _BASE_REQUESTS)
