"""A three-turn chat in each client: a question, a streamed tool call, and an answer to the tool's result.

Each sends every answer back as the client gave it, and returns the call's arguments. As a script, this takes a
function's name, the base URL, the model and the key.
"""

import json
import sys

FIRST, SECOND, RESULT = "Hi", "What is the weather in Paris?", "Sunny"
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": PARAMETERS}}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
SHORT = {"temperature": 0, "max_tokens": 24}
TOO_LONG = "word " * 9000


def in_openais_form(complete, complete_streamed):
    messages = [{"role": "user", "content": FIRST}]
    messages += [complete(messages=messages).choices[0].message.model_dump(), {"role": "user", "content": SECOND}]
    called = complete_streamed(messages=messages, **FORCED).choices[0].message
    (call,) = called.tool_calls
    messages += [called.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert complete(messages=messages, tools=TOOLS).choices[0].message.content
    return json.loads(call.function.arguments)


def with_openai(url, model, key):
    import openai

    chats = openai.OpenAI(base_url=url, api_key=key, max_retries=0).chat.completions

    def streamed(**fields):
        with chats.stream(model=model, **SHORT, **fields) as stream:
            return stream.get_final_completion()

    return in_openais_form(lambda **fields: chats.create(model=model, **SHORT, **fields), streamed)


def with_litellm(url, model, key):
    import litellm

    def complete(**fields):
        return litellm.completion(model=f"openai/{model}", api_base=url, api_key=key, **SHORT, **fields)

    assert raised(lambda: complete(messages=[{"role": "user", "content": TOO_LONG}])) == "ContextWindowExceededError"
    return in_openais_form(
        complete, lambda **fields: litellm.stream_chunk_builder(list(complete(stream=True, **fields)))
    )


def with_langchain(url, model, key):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, model=model, api_key=key, stream_usage=True, **SHORT)
    assert "ContextOverflowError" in raised(lambda: chat.invoke(TOO_LONG))
    messages = [HumanMessage(FIRST)]
    messages += [chat.invoke(messages), HumanMessage(SECOND)]
    first, *rest = chat.bind_tools(TOOLS, tool_choice="weather").stream(messages)
    called = sum(rest, first)
    (call,) = called.tool_calls
    assert 0 < called.usage_metadata["output_tokens"] <= SHORT["max_tokens"]
    assert chat.bind_tools(TOOLS).invoke([*messages, called, ToolMessage(RESULT, tool_call_id=call["id"])]).content
    return call["args"]


def with_llamaindex(url, model, key):
    from llama_index.core.llms import ChatMessage
    from llama_index.llms.openai_like import OpenAILike

    traits = {"is_chat_model": True, "is_function_calling_model": True}
    llm = OpenAILike(api_base=url, model=model, api_key=key, **traits, **SHORT)
    messages = [ChatMessage(content=FIRST)]
    messages += [llm.chat(messages).message, ChatMessage(content=SECOND)]
    *_, called = llm.stream_chat(messages, **FORCED)
    (call,) = llm.get_tool_calls_from_response(called)
    result = ChatMessage(role="tool", content=RESULT, additional_kwargs={"tool_call_id": call.tool_id})
    assert llm.chat([*messages, called.message, result], tools=TOOLS).message.content
    return call.tool_kwargs


def raised(work):
    try:
        work()
    except Exception as error:
        return type(error).__name__
    return "nothing"


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
