"""A model's generation config and chat template are honoured, or refused by name."""

import pytest
import torch
import transformers

from omni_core import Omni
from omni_core.api import InputError, Request
from omni_core.stages.text.generation_config import GenerationDefaults
from omni_core.stages.text.prompts import PromptReader
from support.text import SMOL, answer, pieces, save_model, text_stage, tokenizer

PROMPT = "The keeper counted the ships, and the ships counted the keeper."
LENGTH = 12
SAMPLED = {"do_sample": True, "temperature": 1.4, "top_k": 30, "top_p": 0.95}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", torch.float32)


@pytest.fixture(scope="module")
def stage(folder):
    stage = text_stage(folder)
    yield stage
    stage.close()


@pytest.fixture(scope="module")
def stock(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def generate(prompt=PROMPT, **fields):
        ids = torch.tensor([tokenizer().encode(prompt)])
        torch.manual_seed(3)
        made = model.generate(ids, **{"max_new_tokens": LENGTH, "pad_token_id": 2} | fields)
        return made[0, ids.shape[1] :].tolist()

    return generate


@pytest.fixture
def configure(stage, monkeypatch):
    """Gives the running stage another generation config, which spares a load for each."""

    def configure(**fields):
        config = transformers.GenerationConfig(**{"max_new_tokens": LENGTH} | fields)
        defaults = GenerationDefaults(config, {})
        defaults.check("tiny", "embedded", 49152)
        monkeypatch.setattr(stage, "_defaults", defaults)

    return configure


def favouring(*tokens, bias=20.0):
    return {"sequence_bias": [[[token], bias] for token in tokens]}


# Each is the rest of a config, and the field under test, given the tokens made without that field.
CASES = {
    "bad_words_ids": ({}, lambda usual: [usual[2:4], [usual[6]], [2]]),
    "suppress_tokens": ({}, lambda usual: usual[:2]),
    "begin_suppress_tokens": ({}, lambda usual: usual[:1]),
    "sequence_bias": (
        {"repetition_penalty": 1.8},
        lambda usual: [[[usual[0], 7], 9.0], [[5], 9.0]],
    ),
    "no_repeat_ngram_size": (favouring(5), lambda usual: 2),
    "encoder_no_repeat_ngram_size": (favouring(260), lambda usual: 1),
    "encoder_repetition_penalty": ({}, lambda usual: 30.0),
    "forced_eos_token_id": ({}, lambda usual: 2),
    "exponential_decay_length_penalty": ({}, lambda usual: (2, 3.0)),
    "min_length": (favouring(2), lambda usual: 18),
    "typical_p": (SAMPLED, lambda usual: 0.3),
    "top_h": (SAMPLED, lambda usual: 0.3),
    "epsilon_cutoff": (SAMPLED, lambda usual: 0.05),
    "eta_cutoff": (SAMPLED | favouring(5, bias=9.0) | {"top_k": 0}, lambda usual: 0.9),
    "watermarking_config": (SAMPLED, lambda usual: transformers.WatermarkingConfig(bias=5.0)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_field_gives_the_tokens_of_transformers(stage, stock, configure, name):
    rest, value_of = CASES[name]
    usual = stock(**rest)
    fields = rest | {name: value_of(usual)}
    configure(**fields)
    assert answer(stage, PROMPT, seed=3)[0] == stock(**fields) != usual


def test_a_forced_first_token_puts_off_the_suppression_at_the_beginning(stage, stock, configure):
    fields = {"forced_bos_token_id": 0}
    fields["begin_suppress_tokens"] = [stock("Hi", **fields)[1]]
    configure(**fields)
    assert answer(stage, "Hi")[0] == stock("Hi", **fields)


def test_an_end_token_that_was_forced_still_says_that_the_answer_was_cut(stage, configure):
    configure(forced_eos_token_id=2)
    assert pieces(stage, PROMPT)[-1].finish_reason == "length"


def test_max_length_cuts_no_answer_to_a_prompt_that_nearly_fills_it(stage, configure):
    prompt = tokenizer().encode(PROMPT)
    configure(max_new_tokens=None, max_length=len(prompt) + 2)
    sampling, _ = stage._prepare(Request(seed=0, prompt=PROMPT), prompt)
    assert sampling.max_tokens == stage.effective()["max_model_len"] - len(prompt)


def test_idle_fields_are_accepted(stage, stock, configure):
    neutral = transformers.GenerationConfig._get_default_generation_params()
    idle = {"cache_implementation": "hybrid", "length_penalty": 2.0, "chat_format": "chatml"}
    configure(**neutral | idle | {"suppress_tokens": [], "guidance_scale": 1.0})
    assert not stage._defaults.active
    assert answer(stage, PROMPT)[0] == stock()


@pytest.mark.parametrize(
    ("engine", "fields", "message"),
    [
        ("embedded", {"guidance_scale": 3.0}, '"override_generation_config": {"guidance_scale": n'),
        ("embedded", {"penalty_alpha": 0.6, "top_k": 4}, "`penalty_alpha: 0.6`"),
        ("embedded", {"token_healing": True, "max_time": 2.0}, "`max_time: 2.0`, `token_healing"),
        ("embedded", {"bad_words_ids": [[10**6]]}, "has a bad value"),
        ("vllm", {"no_repeat_ngram_size": 3}, "Set `engine: embedded`, or run without it"),
        ("vllm", {"suppress_tokens": [49152]}, "bans token 49152, which the model lacks"),
        ("vllm", {"suppress_tokens": list(range(200))}, "ban 200 words, and vLLM takes 120"),
    ],
)
def test_the_rest_are_refused(engine, fields, message):
    with pytest.raises(InputError, match=message):
        GenerationDefaults(transformers.GenerationConfig(**fields), {}).check("m", engine, 49152)


def test_the_override_that_a_refusal_names_works(tmp_path, stock):
    folder = save_model(tmp_path, "llama", torch.float32)
    banned = {"bad_words_ids": [stock()[:1]]}
    transformers.GenerationConfig(num_beams=4, **banned).save_pretrained(folder)
    with pytest.raises(InputError, match="`num_beams: 4`") as refusal:
        Omni(folder)
    override = str(refusal.value).partition("the stage ")[2].partition(", in its")[0]
    with Omni(folder, stage_overrides=f'{{"0": {override}}}') as omni:
        chunks = list(omni.stream(PROMPT, max_tokens=LENGTH))
    assert [token for chunk in chunks for token in chunk.tokens] == stock(**banned)
    with pytest.raises(InputError, match="Did you mean 'num_beams'"):
        Omni(folder, override_generation_config={"num_beam": 1})


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHAT = TURNS + "<|im_start|>assistant\n"
SWITCHED = CHAT + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
LEVELLED = "Reasoning: {{ reasoning_effort | default('medium') }}\n" + CHAT


@pytest.fixture(scope="module")
def chatting():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def prompt_of(stage, chatting, monkeypatch):
    """The text that the model reads, given a chat template and a request's options."""

    def prompt_of(template, **options):
        monkeypatch.setattr(stage._model.tokenizer, "chat_template", template)
        monkeypatch.setattr(stage, "_prompts", PromptReader(stage._model, None))
        return chatting.decode(stage._encode(Request(seed=0, prompt="Hi", options=options)))

    return prompt_of


def test_reasoning_effort_goes_through_the_chat_template(prompt_of):
    assert prompt_of(SWITCHED, reasoning_effort="none").endswith("</think>\n\n")
    assert prompt_of(SWITCHED).endswith("assistant\n")
    assert prompt_of(LEVELLED, reasoning_effort="high").startswith("Reasoning: high")
    assert prompt_of(CHAT, reasoning_effort="none") == prompt_of(CHAT)
    with pytest.raises(InputError, match="disagrees with `enable_thinking`"):
        prompt_of(SWITCHED, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})


@pytest.mark.parametrize(
    ("template", "effort"), [(CHAT + "<think>\n", "none"), (LEVELLED, "none"), (CHAT, "high")]
)
def test_an_effort_that_the_template_lacks_is_refused(prompt_of, template, effort):
    with pytest.raises(InputError, match=f"cannot honour `reasoning_effort: '{effort}'`"):
        prompt_of(template, reasoning_effort=effort)


def test_a_model_that_opens_its_own_thoughts_is_kept_from_it(stage, configure, monkeypatch):
    configure(**favouring(9))
    monkeypatch.setattr(stage._model.tokenizer, "get_added_vocab", lambda: {"<think>": 9})
    monkeypatch.setattr(stage, "_prompts", PromptReader(stage._model, None))
    assert 9 in answer(stage, PROMPT)[0]
    assert 9 not in answer(stage, PROMPT, reasoning_effort="none")[0]


def test_what_a_template_would_drop_is_written_into_the_text(prompt_of):
    ada, bob = ({"role": "user", "name": name, "content": "Me."} for name in ("Ada", "Bob"))
    assert "user\nAda: Me.<|im_end|>\n<|im_start|>user\nBob: Me." in prompt_of(
        CHAT, messages=[ada, bob]
    )
    assert "Ada" not in prompt_of(CHAT, messages=[ada])
    no_system = CHAT.replace("in messages", "in messages if m.role != 'system'")
    system = [{"role": "system", "content": "Be brief."}]
    assert "user\nBe brief.\n\nHi" in prompt_of(no_system, messages=system)
    assert "system\nBe brief." in prompt_of(CHAT, messages=system)
