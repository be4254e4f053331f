"""Prompts, templates from files, and forced calls, on SmolLM2's real weights."""

import json
import string

import pytest
import transformers
from tokenizers import AddedToken

from omni_core.api import InputError, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.runtime.result import result_of
from omni_core.stages.text.engine import TokenDelivery
from omni_core.stages.text.template import ChatTemplate
from omni_core.stages.text.template_files import read_templates
from support.text import SMOL, answer, pieces, text_stage, tokenizer
from support.tool_models import real_template, scripted_chat

CITY = {"type": "string", "enum": ["Oslo", "Paris"]}
PARAMETERS = {"properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
QUESTION = "What is the weather in Paris?"


@pytest.fixture(scope="module")
def stage():
    opened = text_stage(SMOL)
    yield opened
    opened.close()


def called(stage, **options):
    chunks = pieces(stage, QUESTION, tools=[WEATHER, CLOCK], max_tokens=60, **options)
    result = result_of(chunks, 0)
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def test_a_template_without_tools_makes_forced_calls_and_refuses_free_ones(stage):
    named = {"type": "function", "function": {"name": "weather"}}
    assert called(stage, tool_choice=named) == [("weather", {"city": "Paris"})]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    assert called(stage, tool_choice=allowed, parallel_tool_calls=False) == [("clock", {})]
    unaided = answer(stage, QUESTION, max_tokens=4)
    assert answer(stage, QUESTION, tools=[WEATHER], tool_choice="none", max_tokens=4) == unaided
    assert not stage.effective()["reads_tools"]
    with pytest.raises(InputError, match=r"ignores tools.*--chat-template"):
        stage.check(Request(seed=0, prompt=QUESTION, options={"tools": [WEATHER]}))


def test_another_template_brings_tools():
    stage = text_stage(SMOL, chat_template=str(real_template("qwen2_5")))
    try:
        assert stage.effective()["reads_tools"]
        assert "<tools>" in answer(stage, QUESTION, tools=[WEATHER], prompt_only=True)[1]
        assert len(called(stage, tool_choice="required", parallel_tool_calls=False)) == 1
    finally:
        stage.close()


def test_a_prompt_may_be_raw_text_or_tokens_or_an_answer_to_go_on_with(stage):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "It is"},
    ]
    options = {"messages": messages, "continue_final_message": True}
    tokens, text = answer(stage, None, prompt_only=True, **options)
    assert text.endswith("<|im_start|>assistant\nIt is")
    continued = answer(stage, None, max_tokens=3, **options)
    assert continued[1].startswith(" ")
    assert answer(stage, text, raw_prompt=True, max_tokens=3) == continued
    assert answer(stage, None, prompt_token_ids=tokens, max_tokens=3) == continued
    assert len(answer(stage, "a " * 9000, raw_prompt=True, prompt_only=True)[0]) > 8192


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_token_ids": [49152]}, "ids are below 49152"),
        ({"raw_prompt": True, "tools": [CLOCK]}, "Leave `tools` out"),
        ({"logit_bias": {"Paris": 1}}, "must be a token id"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
    ],
)
def test_a_bad_option_is_refused_by_name(stage, options, message):
    prompt = None if "prompt_token_ids" in options else QUESTION
    with pytest.raises(InputError, match=message):
        stage.check(Request(seed=0, prompt=prompt, options=options))


def templates_of(**values):
    return read_templates(StageConfig(kind="text", model=SMOL, values=values))


def test_a_template_may_be_saved_in_any_usual_way(tmp_path):
    template = "{% for m in messages %}é\n{{ m.content }}{% endfor %}"
    (tmp_path / "a.jinja").write_text(f"{template} \n\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    for source in (tmp_path / "a.jinja", tmp_path / "tokenizer_config.json", template):
        assert templates_of(chat_template=str(source))["chat_template"] == template


def test_a_tokenizers_config_may_have_several_templates_but_not_none(tmp_path):
    named = {"default": "{{ messages }}", "tool_use": "{{ tools }}{{ messages }}"}
    file = tmp_path / "tokenizer_config.json"
    listed = [{"name": name, "template": template} for name, template in named.items()]
    file.write_text(json.dumps({"chat_template": listed}))
    assert templates_of(chat_template=str(file))["chat_template"] == named
    file.write_text(json.dumps({"eos_token": "</s>"}))
    with pytest.raises(InputError, match=r"has no default.*chat_template\.jinja"):
        templates_of(chat_template=str(file))


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("chat_template", None, "not a file"),
        ("chat_template", b"Hello", "does not write the user's message"),
        ("chat_template", b"{% for", "TemplateSyntaxError"),
        ("chat_template", "{{ messages }}".encode("utf-16"), "Save it as UTF-8"),
        ("response_template", b"{", "is not JSON"),
        ("response_template", b'{"fields": {}}', "not a response template"),
        ("response_template", b'{"start_anchor_pattern": "(", "fields": {"a": {}}}', "not a resp"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, key, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        templates_of(**{key: str(tmp_path / "file")})


def test_a_response_template_says_how_answers_are_read(tmp_path):
    fields = {"reasoning": {"open": "((", "close": "))"}, "content": {}}
    file = tmp_path / "response.json"
    file.write_text(json.dumps({"start_anchor": "assistant\n", "fields": fields}))
    model = scripted_chat(tmp_path, "smollm2").with_name("parrot-model")
    stage = text_stage(model, response_template=str(file))
    try:
        _, new_decoder = stage._prepare(Request(seed=0), answer(stage, "Hi", prompt_only=True)[0])
    finally:
        stage.close()
    written = TokenDelivery(tuple(tokenizer().encode("((Hm.))Hello.")), "length")
    chunk = new_decoder().chunk_of(0, written)
    assert (chunk.reasoning, chunk.text) == ("Hm.", "Hello.")


@pytest.mark.parametrize("strips", [False, True])
def test_a_control_tokens_name_in_a_message_changes_no_other_token_of_sentencepiece(strips):
    names = ["<unk>", "<s>", "</s>", "▁", *string.printable]
    pieces = transformers.LlamaTokenizer(vocab={name: i for i, name in enumerate(names)}, merges=[])
    pieces.add_tokens([AddedToken("<|turn|>", lstrip=strips, rstrip=strips)], special_tokens=True)
    pieces.chat_template = "Chat <s>user\n{{ messages[0].content }}.\n<|turn|>\nmodel"
    template = ChatTemplate(pieces)

    def spelt(text):
        tokens = template.tokens([{"role": "user", "content": text}], {}, 100)
        return "|".join(pieces.convert_ids_to_tokens(tokens))

    assert spelt("<s>") == spelt("<x>").replace("x", "s")
