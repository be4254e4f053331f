"""The command line's flags."""

import argparse
from dataclasses import fields
from typing import Any, NoReturn

from omni_core.config.server import ServerSettings, flag_of
from omni_core.config.settings import DTYPES
from omni_core.plugin import Host

_MODEL = "a Hugging Face id, a folder, or a recipe such as voice-chat"


class _StoreOnce(argparse.Action):
    """Refuses a second value, for a flag whose user could expect both to be used.

    With any other flag the last value wins, so that a script's defaults can be overridden.
    """

    _given: tuple[argparse.Namespace, object] | None = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._given and self._given[0] is namespace and self._given[1] != values:
            # The values are left out of the message, since one may be a key.
            parser.error(f"{option_string} takes one value, and was given two. Give it once")
        self._given = namespace, values
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self.register("action", "once", _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"omni: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="omni",
        description="Runs stock models, alone or in pipelines, on whatever hardware is present.",
        epilog="Exit codes: 0 done, 1 failed, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=Host().version("omni-core") or "?")
    parser.set_defaults(platform=None, debug=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_flags in (
        ("generate", "make text, speech, pictures or video with a model or a pipeline", _generate),
        ("serve", "answer OpenAI's clients over HTTP and WebSocket, with a playground", _serve),
        ("plan", "show what would run, and with which settings, without loading it", _plan),
        ("models", "list the model families and their recipes", _models),
        ("doctor", "show and test each backend", _doctor),
        ("conform", "check a backend or a model family against the conformance suite", _conform),
        ("bench", "measure omni beside its peers", _bench),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_flags(command.add_argument)
        _common(command.add_argument)
    _common(parser.add_argument)
    return parser


def _common(add: Any) -> None:
    unset = argparse.SUPPRESS  # These may come before or after the command.
    add("--platform", default=unset, metavar="NAME", help="the backend (or set OMNI_PLATFORM)")
    add("--debug", default=unset, action="store_true", help="show tracebacks and library warnings")


def _generate(add: Any) -> None:
    add("model", nargs="?", metavar="MODEL", help=_MODEL)
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="repeat it for several results; - reads standard input",
    )
    add("--input", action="append", metavar="FILE", help="a recording or a picture; repeatable")
    _size(add)
    add("--steps", type=int, metavar="N", help="denoising steps (default: the pipeline's)")
    add("--scheduler", metavar="NAME", help="ddim, euler, dpm++, unipc, ... or a diffusers class")
    add(
        "--seed", action="once", type=int, metavar="S", help="sample i uses S + i (default: random)"
    )
    add("--max-tokens", type=int, metavar="N", help="the longest answer")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    add(
        "--voice", action="once", dest="request_voice", metavar="NAME", help="the voice that speaks"
    )
    add("--language", dest="request_language", metavar="CODE", help="the recording's language")
    add("-o", "--output", action="once", metavar="PATH", help="a file or folder (default: out/)")
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other argument of the pipeline, as JSON or text: guidance_scale=5",
    )
    add("--explain", action="store_true", help="show which kernels ran, and why others refused")
    _settings(add)


def _serve(add: Any) -> None:
    add("model", nargs="?", metavar="MODEL", help=_MODEL)
    for own in fields(ServerSettings):
        if own.default is False:
            add(flag_of(own.name), action="store_true", help=own.metadata["help"])
            continue
        is_list, summary = own.default == (), own.metadata["help"]
        note = " (may be repeated)" if is_list else f" (default: {own.default})" * bool(own.default)
        action = "append" if is_list else "once" if own.name == "api_key" else "store"
        add(flag_of(own.name), action=action, metavar=own.metadata["metavar"], help=summary + note)
    add("--max-queued-requests", type=int, metavar="N", help="waiting for a stage (default: 256)")
    _settings(add)


def _plan(add: Any) -> None:
    add("model", nargs="?", metavar="MODEL", help=_MODEL)
    _size(add)
    add("--json", action="store_true", help="print JSON")
    _settings(add)


def _models(add: Any) -> None:
    add("--json", action="store_true", help="print JSON")


def _size(add: Any) -> None:
    add("-n", type=int, default=1, metavar="N", help="how many samples (default: 1)")
    add("--size", metavar="WxH")
    add("--frames", type=int, metavar="N")


def _settings(add: Any) -> None:
    """Each is None unless it was typed."""
    switch = {"action": "store_true", "default": None}
    add("--deploy", "--deploy-config", action="once", metavar="FILE", help="a deploy file")
    add("--stage-overrides", action="once", metavar="JSON", help='{"1": {"max_num_seqs": 4}}')
    add("--stage-init-timeout", type=float, metavar="SECONDS", help="for each stage to start")
    add("--ray-address", metavar="ADDRESS", help="run on this Ray: HOST:PORT, auto or local")
    add("--offload", metavar="MODE", help="auto (default), none, module or layer")
    add("--max-memory", metavar="SIZE", help="such as 8GiB (default: the free memory)")
    add(
        "--diffusion-offload-config",
        action="once",
        metavar="JSON",
        help='{"mode": "layer", "components": ["dit"]}',
    )
    add("--enable-cpu-offload", **switch, help="module offload, of the VAE too")
    add("--enable-layerwise-offload", **switch, help="layer offload")
    add(
        "--enable-distributed-layerwise-offload",
        **switch,
        help="layer offload, shared by the ranks",
    )
    add("--ulysses-degree", type=int, metavar="N", help="ranks that share a denoiser's tokens")
    add("--cfg-parallel-size", type=int, metavar="N", help="2: a rank for each guidance branch")
    add("--pipeline-parallel-size", type=int, metavar="N", help="ranks that share its blocks")
    add("--vae-patch-parallel-size", type=int, metavar="N", help="ranks that share the VAE's tiles")
    add("--vae-tiling", metavar="VALUE", help='on, off, pixels, or {"tile": 512, "overlap": 32}')
    add("--vae-use-tiling", **switch, help="the same as --vae-tiling on")
    add("--vae-use-slicing", **switch, help="decode one sample at a time")
    add("--lora", "--lora-path", action="append", metavar="PATH", help="repeat it to stack several")
    add("--lora-scale", action="append", type=float, metavar="X", help="once, or for each --lora")
    add("--task-type", metavar="NAME", help="MiniMax-H3's denoiser: fl2va, ref2va or combined")
    add("--cache-backend", metavar="NAME", help="a step cache, such as first_block_cache")
    add(
        "--cache-config",
        action="once",
        metavar="JSON",
        help='its options, such as {"threshold": 0.1}',
    )
    add("--revision", metavar="NAME", help="the model's branch, tag or commit (default: main)")
    add("--variant", metavar="NAME", help="its weight files, such as fp16 (default: by the dtype)")
    add("--dtype", choices=DTYPES, help="default: the platform's")
    add("--attention", metavar="KERNEL", help="use this attention kernel, or fail")
    add("--diffusion-attention-backend", metavar="NAME", help="FLASH_ATTN, TORCH_SDPA, CUDNN_ATTN")
    add("--trust-remote-code", **switch, help="let the model run code of its own")
    add("--allow-pickle", **switch, help="load pickled weights, which can run code")
    add("--omni", **switch, help="vLLM-Omni's flag; it is always so here")


def _doctor(add: Any) -> None:
    add("--json", action="store_true", help="print JSON")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for each self-test")


def _conform(add: Any) -> None:
    add("backend", nargs="?", metavar="BACKEND")
    add("--family", metavar="NAME", help="check this model family, in place of a backend")
    add("--model", action="append", default=[], metavar="MODEL", help="check its stage on it too")
    add("--stand-in", action="store_true", help="use the stand-in in its tests, not its device")
    add("--stand-in-file", metavar="FILE", help="use this stand-in")
    add("--json", action="store_true", help="print JSON, with the table on stderr")


def _bench(add: Any) -> None:
    add(
        "suite",
        nargs="?",
        default="all",
        metavar="SUITE",
        help="all (default): unet, vae, wan, attention; device; "
        "memory: offload, tiling, tiling-large, plan; "
        "pipelines: text, voice, batching, hand-off; serving: served, crowd, soak; "
        "scaling: replicas, routing, ulysses, allgather, ray; "
        "families: family-wan, family-z-image and so on",
    )
    add("--rounds", type=int, metavar="N", help="timed runs of each (default: by case)")
    add("--peers", metavar="A,B", help="of compile, openvino, onnxruntime, or none (default: all)")
    add("--json", action="store_true", help="print JSON, with the table on stderr")
