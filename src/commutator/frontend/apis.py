"""Lists the routes that take a body."""

from commutator.frontend.formats import anthropic, openai, responses, tokens

APIS = {api.path: api for module in (openai, responses, anthropic, tokens) for api in module.APIS}
