import asyncio
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled


@function_tool
def weather(city: str) -> str:
    """Gives a city's weather."""
    return f"Rain in {city}"


async def main():
    set_tracing_disabled(True)
    set_default_openai_api("chat_completions" if sys.argv[1] == "chat" else "responses")
    result = Runner.run_streamed(Agent("helper", instructions="Be brief.", model="m", tools=[weather]), "Do the work.")
    async for _ in result.stream_events():
        pass
    print(result.final_output)


asyncio.run(main())
