"""Shorthands for the Responses dialect, and a strict reader of its streams."""

import json

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support import stand_in

RESPONSES = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)

TEMPLATE = "{%- set keep_reasoning = true %}" + stand_in.TEMPLATE
OPENING = "<|turn|>assistant\n"


def turn(role, text):
    return f"<|turn|>{role}\n{text}<|end|>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def sdk(gateway, key="none"):
    """It refuses a reply that does not fit its types."""
    return openai.OpenAI(
        base_url=gateway.url + "/v1",
        api_key=key,
        http_client=gateway.http,
        max_retries=0,
        _strict_response_validation=True,
    )


def create(gateway, **fields):
    response = gateway.post(RESPONSES, **fields)
    Response.model_validate(response)
    return response


def events_of(response):
    """Each is named twice, numbered, and fits the SDK's types but for the code of an overflow."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    pending, count = b"", 0
    for received in response.iter_bytes():
        *frames, pending = (pending + received).split(b"\n\n")
        for frame in frames:
            name, data = frame.decode().split("\n")
            event = json.loads(data.removeprefix("data: "))
            assert name == f"event: {event['type']}" and event["sequence_number"] == count
            EVENT.validate_json(data[6:].replace("context_length_exceeded", "server_error"))
            count += 1
            yield event
    assert not pending


def streaming(gateway, **fields):
    return gateway.http.stream("POST", RESPONSES, json=fields | {"stream": True})


def stream(gateway, **fields):
    with streaming(gateway, **fields) as response:
        return list(events_of(response))
