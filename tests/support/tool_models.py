"""A stand-in for a model that chooses its own tool calls, since none is small enough to test with.

The text stage, SmolLM2's tokenizer and the chat templates are real. Only the drawing of tokens is
not: the stage writes the answers that the chat itself holds, if they follow the request's grammar.
"""

import copy
import json
import re
from importlib.util import find_spec
from pathlib import Path

import transformers

from omni_core.api import OmniError
from omni_core.stages.text.engine import StepLogprobs, TokenDelivery
from omni_core.stages.text.stage import TextStage
from support import scripted
from support.text import SIZES, tokenizer

ENTRY_POINTS = scripted.ENTRY_POINTS.replace(
    "[omni.stages]\n", "[omni.stages]\nparrot = support.tool_models:ParrotStage\n"
)
# As in the real vocabularies, some markup is control tokens, and some is only tokens of its own.
CONTROL_TOKEN = r"<\|[\w\"]+\|?>|<\w+\|>|\[[A-Z_/]{4,}\]"
TAG = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>")


def real_template(name):
    """The chat template of a real model, as trl keeps it."""
    return Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"


def script(*answers):
    """Text for any message. The assistant's next turns are then these, and the last repeats."""
    return f"SCRIPT{json.dumps(answers).encode().hex()}END"


def tokenizer_for(template):
    """SmolLM2's tokenizer, with a real template and the tokens that it names."""
    made = copy.deepcopy(tokenizer())
    made.chat_template = text = real_template(template).read_text()
    made.add_tokens(sorted(set(re.findall(CONTROL_TOKEN, text))), special_tokens=True)
    made.add_tokens(sorted(set(re.findall(TAG, text))))
    return made


def end_tokens_of(made):
    return [made.get_added_vocab()[name] for name in END_TOKENS if name in made.get_added_vocab()]


def scripted_chat(folder, template="qwen3"):
    """Returns a deploy file, which needs `ENTRY_POINTS`."""
    made = tokenizer_for(template)
    sizes = SIZES | {"hidden_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 32768}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(made), eos_token_id=end_tokens_of(made), tie_word_embeddings=True
    )
    model = Path(folder) / "parrot-model"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    made.save_pretrained(model)
    deploy = Path(folder) / "parrot.yaml"
    stage = {"stage_id": 0, "kind": "parrot", "model": str(model), "max_num_seqs": 4}
    deploy.write_text(json.dumps({"stages": [stage]}))
    return deploy


class ParrotStage(TextStage):
    """Writes the next answer of the chat's last `script`, or else "Hello."."""

    def _answer(self, request, prompt, submit, emit, on_tokens=None):
        answer = self._model.tokenizer.encode(scripted_answer(request), add_special_tokens=False)
        tokens = [*answer, min(self._model.eos_token_ids)]

        def replay(sampling, deliver):
            if sampling.grammar and not follows(self._grammars.matcher(sampling.grammar), tokens):
                raise OmniError("The script does not follow the grammar.")
            for count, token in enumerate(tokens[: sampling.max_tokens], 1):
                ending = "length" if count == sampling.max_tokens else None
                top = ((token, -0.5),)[: sampling.logprobs]
                logprobs = () if sampling.logprobs is None else (StepLogprobs(-0.5, top),)
                ending = "stop" if count == len(tokens) else ending
                deliver(TokenDelivery((token,), ending, logprobs=logprobs))
            return lambda: None

        super()._answer(request, prompt, replay, emit)


def follows(matcher, tokens):
    """Whether the grammar's mask would have let each of these tokens be drawn."""
    return all(
        matcher.bias(tokens[:count], count, token + 1)[token] == 0
        for count, token in enumerate(tokens)
    )


def scripted_answer(request):
    answers, turn = ["Hello."], 0
    for message in [*request.options.get("messages", ()), {"content": request.prompt}]:
        if found := re.findall("SCRIPT([0-9a-f]+)END", str(message.get("content"))):
            answers, turn = json.loads(bytes.fromhex(found[-1])), 0
        elif message.get("role") == "assistant":
            turn += 1
    return answers[min(turn, len(answers) - 1)]
