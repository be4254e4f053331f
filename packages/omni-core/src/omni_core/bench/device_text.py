"""Times the embedded engine's decoding of a seeded 8B model, beside transformers' `generate`.

A step of one request must read every weight, so its speed is also given as a share of the
bandwidth that the device is measured to have.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Platform, Text
from omni_core.bench.device import DeviceSetup
from omni_core.bench.memory import folder_on_disk
from omni_core.bench.suite import Result, Suite, SuiteRun, interleave, summarize_times
from omni_core.bench.tables import Columns, format_table, speed_column
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.omni import Omni

_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_TRIAL_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_PEER = "transformers' generate"
_ROUNDS = 3
_BANDWIDTH_TRIES = 5
_MAX_SHORTFALL = 0.25  # A token that was drawn at random would give about 4.

_Generate = Callable[[Tensor, int], Tensor]
"""Continues each row of token ids greedily, by so many tokens. Both tensors are on the host."""


def _run(run: SuiteRun) -> Iterator[Result]:
    setup = DeviceSetup(open_platform(run.platform))
    batches, prompt_length, steps = ((1, 2), 4, 4) if setup.is_trial else ((1, 32), 128, 100)
    torch.manual_seed(0)
    model = _seeded_model(setup)
    # A step reads one row of the embeddings for each request, and the whole of every other weight.
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    weight_bytes -= model.get_input_embeddings().weight.nbytes
    bandwidth = _bandwidth(setup.selector.platform, 2**20 if setup.is_trial else 2**31)
    settings = {"max_model_len": 512, "max_num_seqs": max(batches), "enable_prefix_caching": False}
    with folder_on_disk() as folder:
        _save(model, folder)
        with Omni(folder, platform=run.platform, engine="embedded", **settings) as omni:
            contenders: dict[str, _Generate] = {
                _PEER: partial(_stock_tokens, model),
                "omni": partial(_omni_tokens, omni),
            }
            for batch in batches:
                prompts = torch.randint(1, model.config.vocab_size, (batch, prompt_length))
                rows = _compare(contenders, model, prompts, steps, run.rounds or _ROUNDS)
                rows["omni"]["kernels"] = sorted(kernel_calls(omni))
                seconds = rows["omni"]["median_s"]
                yield {
                    "title": f"a decode step of a batch of {batch}, {weight_bytes / 1e9:.1f} GB",
                    "contenders": rows,
                    "max_error": _MAX_SHORTFALL,
                    "against_generate": rows[_PEER]["median_s"] / seconds,
                    "weight_bytes": weight_bytes,
                    "device_bytes_per_s": bandwidth,
                    "share_of_bandwidth": weight_bytes / seconds / bandwidth,
                }


def _seeded_model(setup: DeviceSetup) -> Any:
    import transformers

    sizes: dict[str, Any] = _TRIAL_SIZES if setup.is_trial else _LLAMA_3_8B
    config = transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    auto_model: Any = transformers.AutoModelForCausalLM
    with setup.device:  # Drawing 8 billion numbers would take minutes on the host.
        return auto_model.from_config(config, dtype=setup.dtype).eval()


def _save(model: Any, folder: Path) -> None:
    """Saves the model with a tokenizer in which token 7 is the word "t7"."""
    import tokenizers
    import transformers

    words = {f"t{token}": token for token in range(model.config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer_class: Any = transformers.PreTrainedTokenizerFast
    tokenizer = tokenizer_class(
        tokenizer_object=backend, eos_token="t0", chat_template="{{ messages[-1].content }}"
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="4GB")


def _bandwidth(platform: Platform, size: int) -> float:
    """Returns the most bytes a second that the device moved, in either a read or a copy."""
    source = torch.ones(size // 4, dtype=torch.float32, device=platform.device())
    target = torch.empty_like(source)

    def copy() -> None:
        target.copy_(source)
        platform.synchronize()

    speeds = []
    for _ in range(_BANDWIDTH_TRIES):
        platform.synchronize()
        speeds.append(size / _seconds(partial(platform.read_through, source)))
        speeds.append(2 * size / _seconds(copy))
    return max(speeds)


def _stock_tokens(model: Any, prompts: Tensor, count: int) -> Tensor:
    ids = prompts.to(model.device)
    output: Tensor = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
    )
    return output[:, -count:].cpu()


def _omni_tokens(omni: Omni, prompts: Tensor, count: int) -> Tensor:
    texts = [" ".join(f"t{token}" for token in prompt) for prompt in prompts.tolist()]
    answers: list[list[int]] = [[] for _ in texts]
    for chunk in omni.stream(texts, max_tokens=count, temperature=0, ignore_eos=True):
        if isinstance(chunk, Text):
            answers[chunk.request] += chunk.tokens
    return torch.tensor(answers)


def _compare(
    contenders: dict[str, _Generate], model: Any, prompts: Tensor, steps: int, rounds: int
) -> dict[str, Result]:
    def seconds_per_step(generate: _Generate) -> float:
        """Takes off the time of a request for one token, which is that of the prefill."""
        whole = _seconds(partial(generate, prompts, steps + 1))
        return (whole - _seconds(partial(generate, prompts, 1))) / steps

    rows: dict[str, Result] = {}
    for name, generate in contenders.items():  # This also compiles kernels, and captures graphs.
        rows[name] = {"error": _shortfall(model, prompts, generate(prompts, steps + 1))}
        generate(prompts, 1)
    timers = {name: partial(seconds_per_step, generate) for name, generate in contenders.items()}
    for name, times in interleave(timers, rounds).items():
        rows[name] |= summarize_times(times)
        rows[name]["tokens_per_s"] = len(prompts) / rows[name]["median_s"]
    return rows


@torch.no_grad()
def _shortfall(model: Any, prompts: Tensor, answers: Tensor) -> float:
    """Returns how far the answers' logits are below the stock model's best, in deviations.

    Two right answers part at the first near tie, so their tokens cannot simply be compared.
    """
    tokens = torch.cat([prompts, answers], dim=1).to(model.device)
    count = answers.shape[1]
    logits = model(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits.float()
    chosen = logits.gather(2, tokens[:, -count:, None])[..., 0]
    return float(((logits.amax(2) - chosen) / logits.std(2)).mean())


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def _table(result: Result) -> str:
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.2f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        "tokens/s": lambda row: f"{row['tokens_per_s']:,.0f}",
        **speed_column(result),
        "error": lambda row: f"{row['error']:.1e}",
    }
    notes = [
        f"omni ran {', '.join(result['contenders']['omni']['kernels'])}",
        f"it read the weights at {result['share_of_bandwidth']:.0%} of the device's measured "
        f"{result['device_bytes_per_s'] / 1e9:,.0f} GB/s",
    ]
    return format_table(result["title"], result["contenders"], columns, notes)


SUITE = Suite(run=_run, table=_table, cpu_only=False)
