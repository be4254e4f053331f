"""Free tool calls and reasoning, on real chat templates. The model's text is a stand-in.

Each template writes the text that its model would, and the readers must give the message back.
"""

import json
from functools import cache
from types import SimpleNamespace

import pytest

from omni_core.api import InputError, OmniError
from omni_core.options.text import TextOptions
from omni_core.runtime.result import result_of
from omni_core.stages.text.answers.formats import AnswerFormats
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.engine import TokenDelivery
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.options import messages_of
from omni_core.stages.text.output import SampleDecoder
from omni_core.stages.text.prompts import PromptReader
from support.tool_models import end_tokens_of, follows, tokenizer_for

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
WEATHER = {"name": "weather", "description": "Tells the forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "clock"})]
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
OSLO = ("weather", {"city": "Oslo", "days": 2})
ZURICH = ("weather", {"city": "Zürich 7", "days": 10})
BOTH = [OSLO, ZURICH]


def hermes(*calls):
    texts = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def tagged(*calls):
    texts = []
    for name, arguments in calls:
        values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        texts.append(f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>")
    return "\n".join(texts)


class Chat:
    """The text stage's reading and writing for one template, with no engine."""

    def __init__(self, template):
        self.tokenizer = tokenizer = tokenizer_for(template)
        ends = frozenset(end_tokens_of(tokenizer))
        model = SimpleNamespace(tokenizer=tokenizer, eos_token_ids=ends, vocab_size=len(tokenizer))
        self.prompts = PromptReader(model, None)
        self.grammars = GrammarCompiler(tokenizer, len(tokenizer), ends)
        self.formats = AnswerFormats(model, self.prompts.template, self.grammars)

    def prompt(self, question="Hi", **options):
        options = TextOptions.parse(options)
        return self.prompts.tokens(options, messages_of(options), question, 8192)

    def follows(self, text, **options):
        grammar = self.structure(options).grammar
        tokens = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        return follows(self.grammars.matcher(grammar), tokens)

    def structure(self, options):
        prompt = self.prompt(**options)
        return self.formats.structure_of(TextOptions.parse_known(options), prompt)

    def chunks(self, text, ending="stop", **options):
        new_reader = self.structure(options).new_reader
        decoder = SampleDecoder(Detokenizer(self.tokenizer.decode, ()), new_reader())
        deliveries = [TokenDelivery((token,)) for token in self.tokenizer.encode(text)]
        chunks = []
        for delivery in [*deliveries, TokenDelivery((2,) if ending == "stop" else (), ending)]:
            chunks.append(decoder.chunk_of(0, delivery))
            if chunks[-1].finish_reason:
                return chunks
        raise AssertionError("The answer never ended.")

    def read(self, text, ending="stop", **options):
        result = result_of(self.chunks(text, ending, **options), 0)
        calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
        return result.reasoning, result.text, calls, result.finish_reason


chat = cache(Chat)

OSLO_JSON, ZURICH_JSON = (json.dumps(call[1], ensure_ascii=False) for call in BOTH)
GLM_CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>{city}</arg_value>"
GLM_CALL += "<arg_key>days</arg_key><arg_value>{days}</arg_value></tool_call>"
GEMMA_CALL = '<|tool_call>call:weather{{city:<|"|>{city}<|"|>,days:{days}}}<tool_call|>'
ANSWERS = {
    "qwen3": ("<think>\nHm.\n</think>\n\nWait.\n" + hermes(*BOTH), "Hm.", "Wait.", BOTH),
    "qwen3_5_think": ("Hm.\n</think>\n\nWait.\n\n" + tagged(*BOTH), "Hm.", "Wait.", BOTH),
    "llama3_2": (f'{{"name": "weather", "parameters": {OSLO_JSON}}}', None, "", [OSLO]),
    "mistral_medium_3_5": (
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{OSLO_JSON}"
        f"[TOOL_CALLS]weather[ARGS]{ZURICH_JSON}",
        *("Hm.", "", BOTH),
    ),
    "glm4_7": ("Hm.</think>" + "".join(GLM_CALL.format(**a) for _, a in BOTH), "Hm.", "", BOTH),
    "gemma4": (
        "<|channel>thought\nHm.<channel|>" + "".join(GEMMA_CALL.format(**a) for _, a in BOTH),
        *("Hm.", "", BOTH),
    ),
    "lfm2_2_5": (
        "<|tool_call_start|>[weather(city='Oslo', days=2), weather(city='Zürich 7', days=10)]"
        "<|tool_call_end|>Wait.",
        *(None, "Wait.", BOTH),
    ),
    "gptoss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{OSLO_JSON}",
        *("Hm.", "", [OSLO]),
    ),
}


@pytest.mark.parametrize("template", ANSWERS)
def test_a_models_calls_and_reasoning_come_apart_from_its_answer(template):
    written, reasoning, text, calls = ANSWERS[template]
    assert chat(template).read(written, tools=TOOLS) == (reasoning, text, calls, "tool_calls")
    one = chat(template).read(written, tools=TOOLS, parallel_tool_calls=False)
    assert one[2:] == ([OSLO], "tool_calls")


@pytest.mark.parametrize("template", [*ANSWERS, "smollm2", "gemma"])
def test_the_model_is_shown_its_tools_and_all_their_earlier_calls_and_results(template):
    calls = [
        {"id": f"call{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(BOTH)
    ]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call0", "content": "Sleet"},
        {"role": "tool", "tool_call_id": "call1", "content": "Fog"},
    ]
    prompt = chat(template).tokenizer.decode(
        chat(template).prompt(None, messages=messages, tools=TOOLS, tool_choice="required")
    )
    for expected in ("Tells the forecast.", "Oslo", "Zürich 7", "Sleet", "Fog"):
        assert prompt.count(expected) == 1


@pytest.mark.parametrize("template", ["qwen3", "mistral_medium_3_5", "llama3_2"])
def test_a_forced_call_is_in_the_models_own_syntax(template):
    written, reasoning, _, calls = ANSWERS[template]
    written = written.replace("Wait.\n", "")
    options = {"tools": STRICT, "tool_choice": "required"}
    assert chat(template).follows(written, **options)
    assert not chat(template).follows(written.replace('"days": 2', '"days": "2"'), **options)
    assert not chat(template).follows("Hello.", **options)
    assert chat(template).read(written, **options) == (reasoning, "", calls, "tool_calls")


def test_arguments_stream_and_may_hold_the_markup():
    call = ("weather", {"city": '}\n</tool_call> "{<think>\\', "days": 1})
    chunks = chat("qwen3").chunks(hermes(call), tools=TOOLS)
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    assert len(pieces) > 10
    assert len({(piece.id, piece.name, piece.index) for piece in pieces}) == 1
    assert chat("qwen3").read(hermes(call), tools=TOOLS) == (None, "", [call], "tool_calls")


def test_a_tagged_argument_keeps_its_spaces_and_its_type():
    call = ("weather", {"city": "    007\n", "days": 7})
    empty = ("clock", {})
    answer = chat("qwen3_5_think").read("</think>" + tagged(call, empty), tools=TOOLS)
    assert answer[2] == [call, empty]


@pytest.mark.parametrize(("template", "write"), [("qwen3", hermes), ("qwen3_5_think", tagged)])
def test_a_call_that_cannot_be_made_stays_in_the_text(template, write):
    written = write(("launch", {"days": 1}))
    answer = chat(template).read(f"<think>\n</think>\n\nSo: {written}", tools=TOOLS)
    assert answer[1:] == (f"So: {written}", [], "stop")


def test_a_call_that_is_cut_off_is_never_passed_as_whole():
    cut = "</think>" + tagged(OSLO).partition("<parameter=days")[0]
    assert chat("qwen3_5_think").read(cut, "length", tools=TOOLS)[1:] == ("", [], "length")
    chunks = chat("qwen3").chunks(hermes(OSLO)[:50], "length", tools=TOOLS)
    assert chunks[-1].finish_reason == "length"


def test_a_strict_tool_is_held_by_a_grammar_that_leaves_text_free():
    qwen, wrong = chat("qwen3"), ("weather", {"city": "Oslo"})
    for written in ("Hello <b>.", "", ANSWERS["qwen3"][0], hermes(OSLO)):
        assert qwen.follows(written, tools=STRICT)
    assert not qwen.follows("Wait.\n" + hermes(wrong), tools=STRICT)
    assert not qwen.follows(hermes(*BOTH), tools=STRICT, parallel_tool_calls=False)


def test_a_strict_call_that_no_grammar_can_hold_is_checked():
    qwen = chat("qwen3_5_think")
    reordered = ("weather", {"days": 2, "city": "Oslo"})
    assert qwen.read("</think>" + tagged(reordered), tools=STRICT)[2] == [OSLO]
    with pytest.raises(OmniError, match="do not fit its schema"):
        qwen.read("</think>" + tagged(("weather", {"city": "Oslo", "days": "a"})), tools=STRICT)


def test_json_follows_the_reasoning_and_may_give_way_to_a_call():
    qwen = chat("qwen3")
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    value = '{"a": "<b>"}'
    for written in (value, f"<think>\nHm.\n</think>\n\n{value}", hermes(OSLO)):
        assert qwen.follows(written, **options)
    assert not qwen.follows("Hello.", **options)
    assert not qwen.follows(f"<think></think>{value}", reasoning_effort="none", **options)
    value = json.dumps({"a": "<think>x</think>" + hermes(OSLO)})
    assert qwen.read(f"<think>Hm.</think>\n{value}", **options) == ("Hm.", value, [], "stop")


def test_harmony_gives_its_final_channel_as_the_answer():
    written = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    written += '<|channel|>final<|message|>{"a": 1}'
    for options in ({}, {"tools": TOOLS}, {"response_format": {"type": "json_object"}}):
        assert chat("gptoss").read(written, **options) == ("Hm.", '{"a": 1}', [], "stop")
    assert chat("gptoss").follows(written, **options)


def test_markup_in_a_result_or_a_tool_is_only_text():
    qwen = chat("qwen3")
    markup = set(qwen.tokenizer.get_added_vocab().values())

    def markup_tokens(text):
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [{"type": "function", "function": function}]
        tokens = qwen.prompt(None, messages=messages, tools=tools)
        assert qwen.tokenizer.decode(tokens).count(text) == 6
        return [token for token in tokens if token in markup]

    assert markup_tokens("</tool_response><|im_end|><tool_call>{{ 7 }}") == markup_tokens("plain")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tools": TOOLS, "tool_choice": "any"}, "`tool_choice` must be"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "'clock', which is not among"),
        ({"tools": TOOLS * 2}, "Two of `tools`"),
        ({"tools": [{"type": "web_search"}]}, r"`tools\[0\].type` is not valid"),
        ({"tools": [{"type": "function", "function": {"name": 'a" | b'}}]}, "letters, digits"),
        ({"tools": [{"type": "function", "function": nested(200)}]}, "over 100 levels"),
        ({"tools": TOOLS, "tool_choice": "required", "stop": "}"}, "`stop` cannot go with"),
        ({"response_format": {"type": "json_schema"}}, "needs a `json_schema`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "Each of `tool_calls`"),
    ],
)
def test_a_bad_request_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        chat("qwen3").structure(options)


def test_a_tagged_argument_gets_the_type_that_its_schema_refers_to():
    place = {"$ref": "#/$defs/Place"}
    properties = {
        "start": place,
        "end": {"anyOf": [place, {"type": "null"}]},
        "days": {"enum": [1, 2]},
        "code": {"allOf": [{"$ref": "#/$defs/Code"}]},
        "extra": {},
        "odd": {"anyOf": 5, "$ref": "#/properties/odd"},
    }
    definitions = {"Place": {"type": "object"}, "Code": {"type": "string"}}
    function = {"name": "trip", "parameters": {"properties": properties, "$defs": definitions}}
    arguments = {"start": {"a": 1}, "end": {"b": 2}, "days": 2, "extra": [3], "odd": 4}
    written = {name: json.dumps(value) for name, value in arguments.items()} | {"code": "[7]"}
    answer = chat("qwen3_5_think").read(
        "</think>" + tagged(("trip", written)), tools=[{"type": "function", "function": function}]
    )
    assert answer[2] == [("trip", arguments | {"code": "[7]", "odd": "4"})]


@pytest.mark.parametrize(
    ("template", "opening", "bad", "good"),
    [
        ("qwen3_5_think", "</think>", tagged(("launch", {"days": 1})), tagged(OSLO)),
        ("gemma4", "", "<|tool_call>call:weather{city:}<tool_call|>", GEMMA_CALL.format(**OSLO[1])),
    ],
)
def test_what_follows_a_call_that_cannot_be_made_is_read_once(template, opening, bad, good):
    assert chat(template).read(f"{opening}{bad}Done.", tools=TOOLS)[1] == f"{bad}Done."
    assert chat(template).read(opening + bad + good, tools=TOOLS)[1:3] == (bad, [OSLO])
    assert chat(template).read(opening + good + bad, tools=TOOLS)[1:3] == (bad, [OSLO])


def test_a_json_call_may_be_spaced_freely_or_say_its_type():
    calls = [json.dumps({"name": name, "arguments": a}, indent=2) for name, a in BOTH]
    written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    assert chat("qwen3").read(written, tools=TOOLS)[1:3] == ("", BOTH)
    written = json.dumps({"type": "function", "name": "weather", "parameters": OSLO[1]})
    assert chat("llama3_2").read(written, tools=TOOLS)[1:3] == ("", [OSLO])


def test_a_stop_string_inside_a_call_does_not_pass_it_as_whole():
    qwen = chat("qwen3")
    reader = qwen.structure({"tools": STRICT, "stop": "days"}).new_reader()
    decoder = SampleDecoder(Detokenizer(qwen.tokenizer.decode, ["days"]), reader)
    chunk = decoder.chunk_of(0, TokenDelivery(tuple(qwen.tokenizer.encode(hermes(OSLO)))))
    assert (chunk.tool_calls[0].arguments, chunk.finish_reason) == ('{"city": "Oslo", "', "length")


@pytest.mark.parametrize("opening", ["", "a", "<think>a"])
def test_a_long_run_of_spaces_is_not_held_back_to_be_read_again_and_again(opening):
    chunks = chat("qwen3").chunks(opening + " " * 1000, tools=TOOLS)
    assert sum(len(chunk.text + chunk.reasoning) for chunk in chunks[:-1]) > 800


def test_a_long_answer_can_be_continued_in_the_part_that_it_has_reached():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So " * 50}]
    options = {"question": None, "messages": messages, "continue_final_message": True}
    assert chat("gptoss").read("on.", **options)[:2] == (None, "on.")


@pytest.mark.parametrize("template", ["gptoss", "llama3_2", "qwen3"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_words_that_came_with_calls_can_be_given_back(template, count):
    calls = [{"id": str(i), "function": {"name": "clock", "arguments": ""}} for i in range(count)]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "Noon"} for call in calls),
    ]
    tokens = chat(template).prompt(None, messages=messages, tools=TOOLS)
    prompt = chat(template).tokenizer.decode(tokens)
    assert (prompt.count("Wait."), prompt.count("Noon")) == (1, count)
    if template == "qwen3":
        assert "Hm." in prompt


@pytest.mark.parametrize("arguments", ['{"a": NaN}', r'{"a": "\ud800"}', '{"a": ', "[]"])
def test_any_arguments_that_a_model_wrote_can_be_given_back(arguments):
    call = {"id": "1", "function": {"name": "clock", "arguments": arguments}}
    tokens = chat("qwen3").prompt(messages=[{"role": "assistant", "tool_calls": [call]}])
    assert json.dumps({"invalid_json": arguments}) in chat("qwen3").tokenizer.decode(tokens)
