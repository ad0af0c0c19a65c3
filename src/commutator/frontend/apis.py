"""Lists the routes that take a body."""

from commutator.frontend.formats import anthropic, openai, responses

APIS = {api.path: api for module in (openai, responses, anthropic) for api in module.APIS}
