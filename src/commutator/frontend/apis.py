"""Lists the routes that take a body."""

from commutator.frontend.formats import anthropic, openai, rerank, responses, tokens

APIS = {api.path: api for module in (openai, responses, anthropic, tokens, rerank) for api in module.APIS}
