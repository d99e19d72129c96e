"""An agent with one tool. As a script, this takes `whole` or `streamed`, the base URL, the model and the key."""

import asyncio
import json
import sys

import agents
import openai


async def main(mode, url, model, key):
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=url, api_key=key), use_for_tracing=False)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return f"Rain in {city}"

    # The SDK would read what is before a slash in the model's name as another provider.
    agent = agents.Agent(name="Forecaster", instructions="Use the tool.", model=f"openai/{model}", tools=[weather])
    question = "What is the weather in Oslo?"
    if mode == "streamed":
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, question)
    return {"answer": result.final_output, "cities": cities, "requests": result.context_wrapper.usage.requests}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
