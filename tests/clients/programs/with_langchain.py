import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def weather(city: str) -> str:
    """Gives a city's weather."""
    return f"Rain in {city}"


model = ChatOpenAI(model="m", use_responses_api=sys.argv[1] == "responses", streaming=True)
agent = create_agent(model, [weather], system_prompt="Be brief.")
print(agent.invoke({"messages": [{"role": "user", "content": "Do the work."}]})["messages"][-1].text)
