"""Tools, formats and tokens on chat, Responses and completions, through the official SDK.

On the one server, SmolLM2 and Whisper are real. `parrot` is a stand-in that writes scripted
answers through the real text stage and Qwen3's template, for what SmolLM2 cannot choose to do.
`describer` is a stand-in that lists the pictures that it is given.
"""

import base64
import io
import json
from typing import Literal

import openai
import pytest
import torch
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from omni_core.server.errors import ApiError
from omni_core.server.responses.store import ResponseStore, StoredResponse
from support import describer, tool_models
from support.runtime import eventually
from support.server import serving
from support.speech import encoded, spoken
from support.text import SMOL
from support.tool_models import script

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of completions.

CONTEXT = 512
ENTRY_POINTS = tool_models.ENTRY_POINTS.replace("parrot =", f"{describer.ENTRY_POINT}parrot =")
QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
OPENING = "The capital of France is"
THINKS_AND_CALLS = (
    "<think>\nTwo cities.\n</think>\n\n"
    '<tool_call>\n{"name": "Weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "Weather", "arguments": {"city": "Rome"}}\n</tool_call>'
)
TRIP = script(THINKS_AND_CALLS, "Both are sunny.")
POSTS = {
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 1},
    "/v1/responses/input_tokens": {"input": QUESTION},
    "/v1/completions": {"prompt": QUESTION, "max_tokens": 1},
    "/tokenize": {"prompt": QUESTION},
    "/detokenize": {"tokens": [5]},
}


class Weather(BaseModel):
    city: Literal["Paris", "Rome"]


class Clock(BaseModel):
    is_local: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    deploy = tool_models.scripted_chat(tmp_path_factory.mktemp("text-routes"))
    (parrot,) = json.loads(deploy.read_text())["stages"]
    smol = {"stage_id": 3, "model": SMOL, "inputs": [], "max_model_len": CONTEXT}
    smol |= {"dtype": "float32", "default_sampling_params": {"temperature": 0}}
    sees = {"stage_id": 1, "kind": "describer", "model": "describer", "inputs": []}
    hears = {"stage_id": 2, "model": "openai/whisper-tiny", "inputs": []}
    deploy.write_text(json.dumps({"stages": [parrot, sees, hears, smol]}))
    flags = "--api-key", "sesame", "--enable-sleep-mode"
    with serving(deploy, *flags, entry_points=ENTRY_POINTS) as server:
        server.parrot = parrot["model"]
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def chat(server):
    def chat(messages=ASKED, model=SMOL, **fields):
        answer = server.client.chat.completions.create(model=model, messages=messages, **fields)
        if fields.get("stream"):
            return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in answer]
        return ChatCompletion.model_validate(answer.to_dict())

    return chat


@pytest.fixture
def respond(server):
    def respond(input=QUESTION, model=SMOL, **fields):
        answer = server.client.responses.create(model=model, input=input, **fields)
        if fields.get("stream"):
            adapter = TypeAdapter(ResponseStreamEvent)
            return [adapter.validate_python(event.to_dict()) for event in answer]
        return Response.model_validate(answer.to_dict())

    return respond


@pytest.fixture
def complete(server):
    def complete(prompt=OPENING, **fields):
        answer = server.client.completions.create(model=SMOL, prompt=prompt, **fields)
        return list(answer) if fields.get("stream") else Completion.model_validate(answer.to_dict())

    return complete


def chat_tokens(server, model=SMOL, **fields):
    answer = server.http.post("/tokenize", json={"model": model, **fields})
    assert answer.is_success, answer.text
    return answer.json()["tokens"]


def shown(server, messages, **fields):
    """The prompt that the stand-in is given for a chat."""
    tokens = chat_tokens(server, server.parrot, messages=messages, **fields)
    body = {"model": server.parrot, "tokens": tokens}
    return server.http.post("/detokenize", json=body).json()["prompt"]


def image(side, detail="auto"):
    Image.new("RGB", (side, side)).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "input_image", "image_url": url, "detail": detail}


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"not": value}
    return value


# Chat


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"Weather", "Clock"}),
        ({"type": "function", "function": {"name": "Clock"}}, {"Clock"}),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {
                    "mode": "required",
                    "tools": [{"type": "function", "function": {"name": "Weather"}}],
                },
            },
            {"Weather"},
        ),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_real_model_is_forced_to_call(server, choice, names):
    (answer,) = server.client.chat.completions.parse(
        model=SMOL, messages=ASKED, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    ).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
    assert type(call.function.parsed_arguments).__name__ == call.function.name
    assert call.function.name in names


def test_free_calls_are_refused_where_the_template_would_ignore_the_tools(chat):
    with pytest.raises(openai.BadRequestError, match="--chat-template"):
        chat(tools=TOOLS)
    assert chat(tools=TOOLS, tool_choice="none", max_tokens=2).choices[0].message.tool_calls is None


def test_a_real_models_answer_fits_its_schema_and_can_be_given_back(server, chat):
    answer = server.client.chat.completions.parse(
        model=SMOL, messages=ASKED, response_format=Weather
    )
    message = answer.choices[0].message
    assert isinstance(message.parsed, Weather)
    assert (
        chat(
            [*ASKED, message.model_dump(warnings=False), *ASKED], max_tokens=1
        ).usage.completion_tokens
        == 1
    )
    (cut,) = chat(response_format={"type": "json_object"}, max_tokens=2).choices
    assert (cut.finish_reason, cut.message.content.lstrip()[0]) == ("length", "{")


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_and_parallel_calls_come_apart_and_go_back_as_they_came(server, chat, streams):
    asked = [{"role": "user", "content": TRIP}]
    fields = {"model": server.parrot, "messages": asked, "tools": TOOLS, "n": 2}
    if streams:
        usage = {"include_usage": True}
        with server.client.chat.completions.stream(**fields, stream_options=usage) as stream:
            deltas = [event for event in stream if event.type.endswith("arguments.delta")]
            answer = stream.get_final_completion()
        assert len(deltas) > 8
    else:
        answer = server.client.chat.completions.parse(**fields)
    for choice in answer.choices:
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", None)
        assert message.reasoning == message.reasoning_content == "Two cities."
        cities = [call.function.parsed_arguments.city for call in message.tool_calls]
        assert cities == ["Paris", "Rome"]
        assert [len(call.id) for call in message.tool_calls] == [9, 9]
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < 20

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Sun."} for call in message.tool_calls
    ]
    (last,) = chat([*asked, message, *results], server.parrot, tools=TOOLS).choices
    assert (last.message.content, last.finish_reason) == ("Both are sunny.", "stop")
    for left_out in ("reasoning", "reasoning_content"):
        prompt = shown(server, [*asked, message.model_dump(exclude={left_out}), *results])
        assert THINKS_AND_CALLS in prompt
        assert prompt.count("Sun.") == 2


def test_log_probabilities_are_those_of_transformers_on_every_route(
    chat, respond, complete, tokenizer
):
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    fields = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    (choice,) = chat(**fields).choices
    written = tokenizer.encode(choice.message.content)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + written[:-1]]), logits_to_keep=3).logits[0]
    best = logits.log_softmax(-1).topk(2)
    names = [[tokenizer.decode(token) for token in row] for row in best.indices]

    streamed = [chunk.choices[0].logprobs for chunk in chat(stream=True, **fields)]
    response = respond(
        max_output_tokens=3, include=["message.output_text.logprobs"], top_logprobs=2
    )
    for tokens in (
        choice.logprobs.content,
        [token for logprobs in streamed if logprobs for token in logprobs.content],
        response.output[0].content[0].logprobs,
    ):
        assert [[top.token for top in token.top_logprobs] for token in tokens] == names
        values = [[token.logprob, token.top_logprobs[1].logprob] for token in tokens]
        torch.testing.assert_close(torch.tensor(values), best.values, atol=2e-3, rtol=0)
        assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content

    (legacy,) = complete(prompt, max_tokens=3, logprobs=2).choices
    columns = legacy.logprobs
    assert [list(top) for top in columns.top_logprobs] == names
    assert columns.token_logprobs == pytest.approx(best.values[:, 0].tolist(), abs=2e-3)
    whole = tokenizer.decode(prompt) + legacy.text
    assert all(map(whole.startswith, columns.tokens, columns.text_offset))


def test_a_responses_log_probabilities_are_those_of_its_text_alone(server, respond):
    answer = script("<think>\nHm.\n</think>\n\nHello there.")
    (part,) = respond(answer, server.parrot, top_logprobs=1).output[1].content
    assert "".join(token.token for token in part.logprobs) == part.text == "Hello there."


def test_logit_bias_forces_a_token(chat, complete, tokenizer):
    (token,) = tokenizer.encode(" cheese")
    fields = {"logit_bias": {str(token): 100}, "max_tokens": 2}
    assert chat(**fields).choices[0].message.content == " cheese cheese"
    assert complete(**fields).choices[0].text == " cheese cheese"


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_usage_is_null_on_other_chunks_unless_it_is_continuous(request, route):
    ask = request.getfixturevalue(route)
    fields = {"stream": True, "max_tokens": 3}
    assert not any("usage" in chunk.to_dict() for chunk in ask(**fields))
    *chunks, last = ask(**fields, stream_options={"include_usage": True})
    assert [chunk.to_dict()["usage"] for chunk in chunks] == [None] * len(chunks)
    chunks = ask(**fields, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 3)
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {last.usage.prompt_tokens}


def test_the_spellings_of_other_clients_are_understood(server, chat):
    def posted(**fields):
        answer = server.http.post("/v1/chat/completions", json={"messages": ASKED} | fields)
        assert answer.is_success, answer.text
        return answer.json()

    assert posted(extra_body={"max_tokens": 2})["usage"]["completion_tokens"] == 2
    listed = posted(sampling_params_list=[{"max_tokens": 1, "seed": 4}, {"top_k": 50}])
    assert (listed["usage"]["completion_tokens"], listed["seed"]) == (1, 4)
    part = {"type": "text", "text": QUESTION, "prompt_cache_breakpoint": {"mode": "explicit"}}
    message = {"role": "user", "content": [part], "reasoning_content": None}
    hinted = posted(messages=[message], seed=-1, language="", max_tokens=1, mm_processor_kwargs={})
    assert hinted["seed"] >= 0
    assert hinted["choices"] == listed["choices"]
    begun = [*ASKED, {"role": "assistant", "content": OPENING}]
    answer = chat(begun, max_tokens=1, extra_body={"continue_final_message": True})
    assert answer.choices[0].message.content == " Paris"


def test_a_model_that_sees_but_cannot_hear_gets_the_words_of_a_recording(chat):
    picture = {"type": "image_url", "image_url": {"url": image(8)["image_url"]}}
    sound = {"data": base64.b64encode(encoded(spoken(QUESTION))).decode(), "format": "wav"}
    turns = [[picture], [{"type": "input_audio", "input_audio": sound}]]
    answer = chat([{"role": "user", "content": parts} for parts in turns], "describer")
    seen, heard = answer.choices[0].message.content.splitlines()
    assert (seen, "France" in heard) == ("user: (8, 8)", True)


# Responses


def test_a_response_is_the_chats_answer(chat, respond):
    expected = chat([{"role": "system", "content": "Be brief."}, *ASKED], max_tokens=4)
    response = respond(instructions="Be brief.", max_output_tokens=4, metadata={"a": "b"})
    assert response.output_text == expected.choices[0].message.content
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == expected.usage.total_tokens
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    assert respond(max_output_tokens=1, stream=True)[-1].type == "response.incomplete"


def test_a_real_model_gives_structured_responses_and_forced_calls(server):
    responses = server.client.responses
    with responses.stream(model=SMOL, input=QUESTION, text_format=Weather) as stream:
        parsed = stream.get_final_response()
    assert isinstance(parsed.output_parsed, Weather)
    choice = {"type": "function", "name": "Clock"}
    given_back = [*ASKED, *(item.model_dump() for item in parsed.output), *ASKED]
    response = responses.parse(model=SMOL, input=given_back, tools=TOOLS, tool_choice=choice)
    assert [type(call.parsed_arguments) for call in response.output] == [Clock]


def test_a_streamed_response_has_openais_events_in_order(server, respond):
    answer = script(THINKS_AND_CALLS.replace("\n\n", "\n\nLooking.\n"))
    events = respond(answer, server.parrot, tools=FLAT_TOOLS, stream=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]

    def text_item(kind):
        part = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *part, "output_item.done"]

    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    call = ["output_item.added", *arguments, "output_item.done"]
    items = [*text_item("reasoning_text"), *text_item("output_text"), *call, *call]
    distinct = [name for name, before in zip(names, ["", *names], strict=False) if name != before]
    assert distinct == ["created", "in_progress", *items, "completed"]

    output = events[-1].response.output
    assert [event.item for event in events if event.type.endswith("item.done")] == output
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(each.delta for each in deltas if each.item_id == item.id) for item in output]
    whole = [item.content[0].text for item in output[:2]] + [item.arguments for item in output[2:]]
    assert joined == whole == ["Two cities.", "Looking.", '{"city": "Paris"}', '{"city": "Rome"}']
    assert all(output[event.output_index].id == event.item_id for event in deltas)
    raw = server.http.post(
        "/v1/responses", json={"input": "Hi", "model": server.parrot, "stream": True}
    )
    assert raw.text.startswith("event: response.created\ndata: {")


def test_a_failure_in_a_streamed_response_ends_it_and_is_raised_by_the_sdk(server, respond):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "fail"}, image(8)]}]
    with pytest.raises(openai.APIError) as failure:
        respond(asked, "describer", stream=True)
    assert not isinstance(failure.value, openai.APIStatusError)
    body = {"model": "describer", "input": asked, "stream": True}
    *_, last = server.http.post("/v1/responses", json=body).text.strip().split("\ndata: ")
    failed = TypeAdapter(ResponseStreamEvent).validate_json(last)
    assert (failed.type, failed.response.error.code) == ("response.failed", "server_error")


def test_pictures_stay_in_their_places_in_messages_and_results(respond):
    first = respond([{"role": "user", "content": [image(1024, "low"), image(1024)]}], "describer")
    assert first.output_text == "user: (512, 512)\nuser: (1024, 1024)\n"
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": [image(8, "low")]}
    second = respond([call, result], "describer", previous_response_id=first.id)
    assert (
        second.output_text == f"{first.output_text}assistant: {first.output_text}\ntool: (8, 8)\n"
    )


def test_a_conversation_goes_on_by_id_by_reference_or_by_value(server, respond):
    fields = {"model": server.parrot, "tools": FLAT_TOOLS}
    first = respond(TRIP, instructions="Only for this turn.", **fields)
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sun."}
        for call in first.output[1:]
    ]
    asked = {"role": "user", "content": [{"type": "input_text", "text": TRIP}]}
    answers = [
        respond(results, previous_response_id=first.id, **fields),
        respond([asked, *({"id": item.id} for item in first.output), *results], **fields),
        respond([asked, *first.output, *results], **fields),
        respond([asked, *(item.model_dump() for item in first.output), *results], **fields),
    ]
    calls = [
        {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in first.output[1:]
    ]
    as_chat = [
        {"role": "user", "content": TRIP},
        {"role": "assistant", "reasoning": "Two cities.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "Sun."} for call in calls),
    ]
    count = len(chat_tokens(server, server.parrot, messages=as_chat, tools=TOOLS))
    outcomes = {(answer.output_text, answer.usage.input_tokens) for answer in answers}
    assert outcomes == {("Both are sunny.", count)}
    counter = server.client.responses.input_tokens
    assert (
        counter.count(input=results, previous_response_id=first.id, **fields).input_tokens == count
    )

    listed = server.client.responses.input_items.list(answers[0].id, limit=2, order="asc")
    kinds = ["message", "reasoning", *["function_call"] * 2, *["function_call_output"] * 2]
    assert [item.type for item in listed] == kinds
    page = server.http.get(f"/v1/responses/{answers[0].id}/input_items").json()
    assert [item.type for item in ResponseItemList.model_validate(page).data] == kinds[::-1]


def test_a_response_is_stored_until_it_is_deleted_unless_it_asks_not_to_be(server, respond):
    responses = server.client.responses
    kept = respond([{"role": "user", "content": "Hi", "id": "mine"}], server.parrot)
    later = respond("Again", server.parrot, previous_response_id=kept.id)
    assert responses.retrieve(kept.id).to_dict() == kept.to_dict()
    with pytest.raises(openai.NotFoundError):
        respond([{"type": "item_reference", "id": "mine"}], server.parrot)
    responses.delete(kept.id)
    for gone in (kept, respond("Hi", server.parrot, store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError, match="`previous_response_id`"):
            respond(previous_response_id=gone.id)
        with pytest.raises(openai.NotFoundError, match="item_reference"):
            respond([{"id": gone.output[0].id}])
    assert len(list(responses.input_items.list(later.id))) == 3
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(later.output[0].id)
    eventually(lambda: "GET /v1/responses/msg_..." in server.log)
    assert "GET /v1/responses/resp_..." in server.log
    assert kept.id not in server.log


def test_a_full_store_drops_the_response_that_was_used_least_recently():
    store = ResponseStore(max_bytes=3000)
    for name in "ab":
        assert store.keep(name, StoredResponse("x" * 1000, [], []))
    store.get("a")
    assert store.keep("c", StoredResponse("x" * 1000, [], []))
    assert not store.keep("d", StoredResponse("x" * 3000, [], []))
    store.get("a")
    store.get("c")
    with pytest.raises(ApiError, match="No stored response"):
        store.get("b")


def test_truncation_drops_the_oldest_turns_and_leaves_room_for_the_answer(respond):
    old = [{"role": role, "content": "word " * 150} for role in ("user", "assistant")]
    recent = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}, *ASKED]
    fields = {"instructions": "Be brief.", "max_output_tokens": 1}
    turns = [*old, *old, {"role": "user", "content": "word " * CONTEXT}, old[1], *recent]
    with pytest.raises(openai.BadRequestError, match="max_model_len"):
        respond(turns, **fields)
    cut, whole = (respond(input, truncation="auto", **fields) for input in (turns, recent))
    assert cut.usage.input_tokens == whole.usage.input_tokens
    assert [notice["code"] for notice in cut.notices] == ["input_truncated"]
    assert "notices" not in whole.to_dict()


def test_room_for_the_answer_counts_in_truncation(server):
    turns = [{"role": role, "content": "word " * 200} for role in ("user", "assistant")] + ASKED
    body = {"model": SMOL, "input": turns, "truncation": "auto"}
    counts = [
        server.http.post("/v1/responses/input_tokens", json=body | more).json()["input_tokens"]
        for more in ({"max_output_tokens": 1}, {})
    ]
    assert counts == [len(chat_tokens(server, messages=each)) for each in (turns, ASKED)]


def test_conversations_and_cancelling_are_refused_by_name(server):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        server.client.conversations.create()
    with pytest.raises(openai.BadRequestError, match="background"):
        server.client.responses.cancel("resp_1")


# Completions and tokens


def test_completions_continue_lists_of_texts_or_of_tokens(complete, tokenizer):
    prompts = [OPENING, "One, two, three,"]
    tokens = [tokenizer.encode(prompt) for prompt in prompts]
    fields = {"n": 2, "max_tokens": 3, "temperature": 1, "seed": 3, "echo": True}
    answer = complete(prompts, **fields)
    texts = [choice.text for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert all(text.startswith(prompts[index // 2]) for index, text in enumerate(texts))
    assert len(set(texts)) > 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        sum(map(len, tokens)),
        12,
    )
    assert [choice.text for choice in complete(prompts[1], **fields).choices] == texts[2:]
    streamed = ["", "", "", ""]
    for chunk in complete(tokens, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_a_completion_has_16_tokens_unless_it_stops_sooner(complete):
    plain = complete("1, 2, 3,")
    assert (plain.usage.completion_tokens, plain.choices[0].finish_reason) == (16, "length")
    (stopped,) = complete("1, 2, 3,", stop="6").choices
    assert (stopped.text, stopped.finish_reason) == (" 4, 5, ", "stop")


@pytest.mark.parametrize("text", ["", "naïve 🙂\r\n<|im_end|>", "word " * 2 * CONTEXT], ids=len)
def test_text_goes_to_its_tokens_and_back(server, tokenizer, text):
    answer = server.http.post("/tokenize", json={"model": SMOL, "prompt": text}).json()
    tokens = tokenizer.encode(text)
    assert answer == {
        "count": len(tokens),
        "max_model_len": CONTEXT,
        "tokens": tokens,
        "token_strs": None,
    }
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


@pytest.mark.parametrize("opens_turn", [False, True])
def test_a_chat_is_tokenized_through_its_template(server, tokenizer, opens_turn):
    expected = tokenizer.apply_chat_template(ASKED, add_generation_prompt=opens_turn)["input_ids"]
    assert chat_tokens(server, messages=ASKED, add_generation_prompt=opens_turn) == expected


# What every route does

CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
DEEP_TOOL = {"name": "f", "parameters": nested(300)}
ORPHAN = {"type": "function_call_output", "call_id": "x", "output": ""}
REFUSALS = [
    (CHAT, {"functions": [{"name": "f"}]}, "Give them as `tools`"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    (CHAT, {"tools": [{"type": "function", "function": DEEP_TOOL}]}, "`tools` is nested"),
    (CHAT, {"tools": TOOLS * 65}, "128"),
    (CHAT, {"messages": [{"role": "tool", "content": "1"}]}, "`tool_call_id`"),
    (CHAT, {"top_logprobs": 2}, "`logprobs`"),
    (CHAT, {"logit_bias": {"Paris": 1}}, "`logit_bias`"),
    (CHAT, {"max_tokens": 1, "extra_body": {"max_tokens": 2}}, "another value in `extra_body`"),
    (CHAT, {"sampling_params_list": [{"best_of": 2}]}, "no `best_of`"),
    (CHAT, {"sampling_params_list": [{"messages": []}]}, "no `messages`"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search'"),
    (RESPONSES, {"tool_choice": {"type": "file_search"}}, "'file_search'"),
    (RESPONSES, {"tools": [{"type": "function", **DEEP_TOOL}]}, "`tools` is nested"),
    (RESPONSES, {"background": True}, "`background"),
    (RESPONSES, {"conversation": "conv_1"}, "`previous_response_id`"),
    (RESPONSES, {"max_tokens": 1}, "Use `max_output_tokens`"),
    (RESPONSES, {"max_output_tokens": 0}, "`max_output_tokens`"),
    (RESPONSES, {"input": []}, "nothing to answer"),
    (RESPONSES, {"input": [ORPHAN]}, "No function_call"),
    (RESPONSES, {"input": [{"type": "mcp_call"}]}, "mcp_call"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content"),
    (
        RESPONSES,
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
        "reads no pictures",
    ),
    (COMPLETIONS, {"suffix": "."}, "`suffix"),
    (COMPLETIONS, {"best_of": 2}, "`best_of`"),
    (COMPLETIONS, {"echo": True, "logprobs": 1}, "`echo`"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 2}, "--max-n"),
    (COMPLETIONS, {"prompt": [10**6]}, "ids are below"),
    (COMPLETIONS, {"prompt": ["a", "word " * CONTEXT], "stream": True}, "max_model_len"),
    ("/tokenize", {"messages": ASKED}, "either"),
    ("/tokenize", {"return_token_strs": True}, "`return_token_strs"),
    ("/detokenize", {"tokens": [10**6]}, "ids are below"),
]


@pytest.mark.parametrize(("path", "fields", "words"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, words):
    body = POSTS.get(path, {"messages": ASKED}) | {"model": SMOL} | fields
    refusal = server.http.post(path, json=body)
    assert refusal.status_code == 400
    assert words in refusal.json()["error"]["message"]


@pytest.mark.parametrize("path", POSTS)
def test_each_route_is_guarded_counted_and_private(server, path):
    def status(body=POSTS[path], **headers):
        return server.http.post(path, json=body, headers=headers).status_code

    served = server.metric(sample := f'omni_requests_total{{route="{path}",status="200"}}')
    assert status(Authorization="Bearer wrong") == 401
    assert status(Origin="https://elsewhere.example") == 403
    assert status({"user": [0] * 300_000}) == 413
    assert status(POSTS[path] | {"Zanzibar": "Zanzibar"}) == 400
    assert status() == 200
    eventually(lambda: server.metric(sample) == served + 1)
    assert "Zanzibar" not in server.log
    assert "France" not in server.log


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_no_client_finds_anothers_prompt_in_the_cache(respond, complete, field):
    text = "word " * 16
    for cached in (
        lambda **salt: (
            respond(
                text, instructions="Go.", max_output_tokens=1, **salt
            ).usage.input_tokens_details
        ),
        lambda **salt: complete(text, max_tokens=1, **salt).usage.prompt_tokens_details,
    ):
        counts = [cached(extra_body={field: name}).cached_tokens for name in ("ada", "bob", "ada")]
        assert counts[0] == counts[1] == 0 < counts[2]


@pytest.mark.parametrize("path", [RESPONSES, COMPLETIONS])
def test_a_client_that_leaves_stops_the_real_engine(server, path):
    finished = server.metric(sample := 'omni_stage_seconds_count{kind="text",stage="3"}')
    endless = dict.fromkeys(POSTS[path].keys() & {"max_tokens", "max_output_tokens"})
    body = POSTS[path] | endless | {"model": SMOL, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", path, json=body) as answer:
        assert answer.is_success
    eventually(lambda: not server.stages()[3]["requests"])
    assert server.metric(sample) == finished


def test_a_sleeping_model_refuses_every_route_but_keeps_its_responses(server, respond):
    kept = respond("Hi", server.parrot)
    assert server.http.post("/v1/omni/sleep", json={"stage_ids": [0]}).is_success
    try:
        for path, body in POSTS.items():
            refusal = server.http.post(path, json=body | {"model": server.parrot})
            assert refusal.json()["error"]["code"] == "stage_asleep"
        assert server.client.responses.retrieve(kept.id).output_text == "Hello."
    finally:
        assert server.http.post("/v1/omni/wakeup", json={}).is_success
