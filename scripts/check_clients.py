"""Check that unmodified client libraries complete a tool round trip and get a typed reply.

Install the libraries in an environment of their own, start the default cluster, and run this there:

pip install openai anthropic langchain-openai openai-agents instructor litellm pydantic-ai
python scripts/check_clients.py [URL] [--only NAME ...]

The default model is too small to call a tool of its own accord, so each first turn demands a call.
"""

import argparse
import asyncio
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import openai
from pydantic import BaseModel, Field

# The libraries must talk to nothing but the server.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", OPENAI_AGENTS_DISABLE_TRACING="1")
os.environ.update(LANGSMITH_TRACING="false")

Name = Annotated[str, Field(max_length=24)]
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
REQUEST = {"role": "user", "content": "Name a city in France, and say if it is the capital."}
SAMPLING = {"temperature": 0, "max_tokens": 200}
asked: list[str] = []


class City(BaseModel):
    name: Name
    is_capital: bool


class Weather(BaseModel):
    """Tell the weather in a city."""

    city: Name


def weather(city: Name) -> str:
    """Tell the weather in a city."""
    asked.append(Weather(city=city).city)
    return "It is sunny."


FUNCTION = {"name": "weather", "description": Weather.__doc__}
CHAT_TOOL = {"type": "function", "function": FUNCTION | {"parameters": Weather.model_json_schema()}}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
Outcome = tuple[str, City]  # the answer after the tool's result, and the typed reply


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    model: str

    @property
    def options(self) -> dict[str, str]:
        return {"base_url": f"{self.url}/v1", "api_key": self.key}


def result_of(call) -> dict[str, str]:
    content = weather(**json.loads(call.function.arguments))
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def openai_chat(server: Server) -> Outcome:
    def ask(**fields):
        chat = openai.OpenAI(**server.options).chat.completions
        with chat.stream(model=server.model, **SAMPLING, **fields) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0].message

    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    first = ask(messages=[QUESTION], tools=tools, **ONE_CALL)
    history = [QUESTION, first, *map(result_of, first.tool_calls)]
    answer = ask(messages=history, tools=tools, tool_choice="none")
    return answer.content, ask(messages=[REQUEST], response_format=City).parsed


def openai_responses(server: Server) -> Outcome:
    def ask(**fields):
        responses = openai.OpenAI(**server.options).responses
        with responses.stream(model=server.model, temperature=0, **fields) as stream:
            return stream.get_final_response()

    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    (call,) = ask(input=[QUESTION], tools=tools, **ONE_CALL).output
    result = {"call_id": call.call_id, "output": weather(call.parsed_arguments.city)}
    history = [QUESTION, call, {"type": "function_call_output", **result}]
    answer = ask(input=history, tools=tools, tool_choice="none")
    return answer.output_text, ask(input=[REQUEST], text_format=City).output_parsed


def anthropic_messages(server: Server) -> Outcome:
    import anthropic

    def ask(**fields):
        messages = anthropic.Anthropic(base_url=server.url, api_key=server.key).messages
        with messages.stream(
            model=server.model, max_tokens=200, extra_body=SAMPLING, **fields
        ) as stream:
            return stream.get_final_message()

    tools = [FUNCTION | {"input_schema": Weather.model_json_schema()}]
    (call,) = ask(
        messages=[QUESTION], tools=tools, tool_choice={"type": "tool", "name": "weather"}
    ).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    history = [
        QUESTION,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    answer = ask(messages=history, tools=tools, tool_choice={"type": "none"})
    return answer.content[0].text, ask(messages=[REQUEST], output_format=City).parsed_output


def langchain(server: Server) -> Outcome:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, own = ChatOpenAI(model=server.model, **server.options, **SAMPLING), tool(weather)
    first, *rest = model.bind_tools([own], **ONE_CALL).stream([QUESTION])
    reply = sum(rest, first)
    history = [QUESTION, reply, *map(own.invoke, reply.tool_calls)]
    answer = "".join(
        each.content for each in model.bind_tools([own], tool_choice="none").stream(history)
    )
    *_, typed = model.with_structured_output(City).stream([REQUEST])
    return answer, typed


def agents_sdk(server: Server) -> Outcome:
    import agents

    async def run(question: dict[str, str], settings: dict, **options):
        model = agents.OpenAIResponsesModel(server.model, openai.AsyncOpenAI(**server.options))
        settings = agents.ModelSettings(**SAMPLING, **settings)
        agent = agents.Agent("helper", model=model, model_settings=settings, **options)
        result = agents.Runner.run_streamed(agent, question["content"])
        async for _ in result.stream_events():
            pass
        return result.final_output

    answer = asyncio.run(run(QUESTION, ONE_CALL, tools=[agents.function_tool(weather)]))
    return answer, asyncio.run(run(REQUEST, {}, output_type=City))


def pydantic_ai(server: Server) -> Outcome:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(_) -> dict:
        return SAMPLING | {
            "parallel_tool_calls": False,
            "tool_choice": "auto" if asked else "required",
        }

    async def run(question: dict[str, str], **options):
        model = OpenAIChatModel(server.model, provider=OpenAIProvider(**server.options))
        async with Agent(model, model_settings=settings, **options).run_stream(
            question["content"]
        ) as result:
            return await result.get_output()

    return asyncio.run(run(QUESTION, tools=[weather])), asyncio.run(run(REQUEST, output_type=City))


def instructor_tools(server: Server) -> Outcome:
    """Instructor asks for each typed value through a forced call."""
    import instructor

    class Answer(BaseModel):
        text: Annotated[str, Field(min_length=1, max_length=80)]

    chat, fields = (
        instructor.from_openai(openai.OpenAI(**server.options)).chat.completions,
        SAMPLING | {"model": server.model},
    )
    _, completion = chat.create_with_completion(
        messages=[QUESTION], response_model=Weather, **fields
    )
    first = completion.choices[0].message
    history = [QUESTION, first.model_dump(), *map(result_of, first.tool_calls)]
    answer = chat.create(messages=history, response_model=Answer, **fields)
    *_, typed = chat.create_partial(messages=[REQUEST], response_model=City, **fields)
    return answer.text, City.model_validate(typed.model_dump())


def litellm_completion(server: Server) -> Outcome:
    import litellm

    def ask(**fields):
        fields |= server.options | SAMPLING
        chunks = litellm.completion(f"openai/{server.model}", stream=True, **fields)
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    first = ask(messages=[QUESTION], tools=[CHAT_TOOL], **ONE_CALL)
    history = [QUESTION, first, *map(result_of, first.tool_calls)]
    answer = ask(messages=history, tools=[CHAT_TOOL], tool_choice="none")
    typed = ask(messages=[REQUEST], response_format=City)
    return answer.content, City.model_validate_json(typed.content)


CHECKS: dict[str, Callable[[Server], Outcome]] = {
    "openai": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "langchain": langchain,
    "openai-agents": agents_sdk,
    "pydantic-ai": pydantic_ai,
    "instructor": instructor_tools,
    "litellm": litellm_completion,
}


def passes(name: str, server: Server) -> bool:
    asked.clear()
    try:
        answer, typed = CHECKS[name](server)
    except Exception:
        print(f"FAILED {name}: {traceback.format_exc()}")
        return False
    is_right = bool(asked and answer and isinstance(typed, City))
    print(f"{'passed' if is_right else 'FAILED'} {name}: {asked}, {answer[:60]!r}, {typed!r}")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()
    key = os.environ.get("PDLOOP_API_KEY", "none")
    model = openai.OpenAI(base_url=f"{args.url}/v1", api_key=key).models.list().data[0].id
    results = [passes(name, Server(args.url, key, model)) for name in args.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
