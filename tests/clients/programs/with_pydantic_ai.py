import sys

from pydantic_ai import Agent


def weather(city: str) -> str:
    """Gives a city's weather."""
    return f"Rain in {city}"


print(Agent(f"openai-{sys.argv[1]}:m", instructions="Be brief.", tools=[weather]).run_sync("Do the work.").output)
