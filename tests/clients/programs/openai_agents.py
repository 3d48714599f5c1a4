"""Two turns with OpenAI's Agents SDK, which sends only what is new. Prints each turn's answer."""

import asyncio
import json
import sys

import agents


@agents.function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sleet in {city}."


async def main(mode):
    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Forecaster", model="finback", tools=[weather])
    previous, answers = None, []
    for question in ("Oslo", "Bergen"):
        options = {"previous_response_id": previous, "auto_previous_response_id": True}
        if mode == "stream":
            result = agents.Runner.run_streamed(agent, question, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, question, **options)
        previous = result.last_response_id
        answers.append(result.final_output)
    sys.stdout.write(json.dumps(answers))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
