import json
import os
import sys

import litellm

litellm.telemetry = False
url = os.environ["OPENAI_BASE_URL"]
model, url = ("hosted_vllm/m", url) if sys.argv[1] == "chat" else ("anthropic/m", url.removesuffix("/v1"))
parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {"name": "weather", "description": "Gives a city's weather.", "parameters": parameters}
tools = [{"type": "function", "function": function}]
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Do the work."}]
for _ in range(8):
    message = litellm.completion(model, messages, tools=tools, api_base=url, api_key="none").choices[0].message
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        city = json.loads(call.function.arguments)["city"]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"})
print(message.content)
