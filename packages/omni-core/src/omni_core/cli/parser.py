"""Builds the parser of the command line."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from omni_core.plugin import Host

_MODEL = "A Hugging Face id, a folder, a safetensors or GGUF file, or a recipe such as voice-chat"


class _StoreOnce(argparse.Action):
    """Refuses a second value, for a flag whose user could expect both to be used.

    With any other flag the last value wins, so that a script's defaults can be overridden.
    """

    _previous: tuple[argparse.Namespace, object] | None = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._previous is not None:
            previous_namespace, previous_values = self._previous
            if previous_namespace is namespace and previous_values != values:
                # The values are left out of the message, since one may be a key.
                parser.error(f"{option_string} takes one value, and was given two. Give it once")
        self._previous = (namespace, values)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    """Adds its flags only when it is used, so that `omni --help` need not import pydantic."""

    def __init__(
        self, add_flags: Callable[[argparse.ArgumentParser], None] | None = None, **options: Any
    ) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self.register("action", "once", _StoreOnce)
        self._add_flags = add_flags

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if self._add_flags is not None:
            _add_common_flags(self)
            self._add_flags(self)
            self._add_flags = None
        arguments, others = super().parse_known_args(args, namespace)
        if self.get_default("takes_several_models"):
            # argparse takes only one run of positionals, and a flag may stand between two models.
            while others and not others[0].startswith("-"):
                arguments.model = [*arguments.model, others.pop(0)]
        return arguments, others

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"omni: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of `omni` and all its commands."""
    parser = _Parser(
        prog="omni",
        description="Runs stock models, alone or in pipelines, on whatever hardware is present.",
        epilog="Exit codes: 0 done, 1 failed, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=Host().version("omni-core") or "?")
    parser.set_defaults(platform=None, debug=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_flags in (
        ("generate", "Make text, speech, pictures or video with a model or a pipeline", _generate),
        ("serve", "Answer OpenAI's clients over HTTP and WebSocket, with a playground", _serve),
        ("plan", "Show what would run, and with which settings, without loading it", _plan),
        ("models", "List the model families and their recipes", _models),
        ("doctor", "Show and test each backend", _doctor),
        ("conform", "Check a backend or a model family against the conformance suite", _conform),
        ("bench", "Measure omni beside its peers", _bench),
    ):
        commands.add_parser(name, help=summary, description=f"{summary}.", add_flags=add_flags)
    _add_common_flags(parser)
    return parser


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    unset = argparse.SUPPRESS  # These may come before or after the command.
    add("--platform", default=unset, metavar="NAME", help="The backend (or set OMNI_PLATFORM)")
    add("--debug", default=unset, action="store_true", help="Show tracebacks and library warnings")


def _add_deployment_flags(
    parser: argparse.ArgumentParser, *more_keys: str, takes_several: bool = False
) -> None:
    """Adds the flags that say what to load. Call it last, so that omni's flags win any clash."""
    from omni_core.cli import flags

    add = parser.add_argument
    if takes_several:
        several = f"{_MODEL}. Several are served side by side, each under its own name"
        add("model", nargs="*", metavar="MODEL", help=several)
        parser.set_defaults(takes_several_models=True)
    else:
        add("model", nargs="?", metavar="MODEL", help=_MODEL)
    add("--deploy", "--deploy-config", action="once", metavar="FILE", help="A deploy file")
    add(
        "--stage-overrides",
        action="once",
        metavar="JSON",
        help='Keys for single stages, such as {"1": {"max_num_seqs": 4}}',
    )
    add("--ray-address", metavar="ADDRESS", help="Run on this Ray: HOST:PORT, auto or local")
    add("--omni", action="store_true", default=None, help="vLLM-Omni's flag, which changes nothing")
    flags.add_key_flags(parser, *more_keys)


def _generate(parser: argparse.ArgumentParser) -> None:
    from omni_core.cli import flags

    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="The prompt, or - to read standard input. Repeat it for several results",
    )
    add(
        "--input",
        action="append",
        default=[],
        metavar="FILE",
        help="A recording, a picture, a video or a text to read aloud, or - to read standard input "
        "(may be repeated)",
    )
    flags.add_sample_count_flag(parser)
    flags.add_seed_flag(parser)
    flags.add_option_flags(parser, *flags.OPTION_FLAGS)
    add("-o", "--output", action="once", metavar="PATH", help="A file or folder (default: out/)")
    add(
        "--format",
        action="once",
        metavar="EXTENSION",
        help="The format for a folder or a pipe, such as srt, vtt, json, mp3 or jpg",
    )
    add(
        "--provenance",
        action="once",
        choices=("settings", "prompts", "none"),
        help="What a file says of how it was made: settings (default), prompts too, or none",
    )
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="Any other option or argument of the pipeline, as JSON or text: guidance_scale=5",
    )
    add("--explain", action="store_true", help="Show which kernels ran, and why others refused")
    _add_deployment_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    from omni_core.cli import flags

    flags.add_server_flags(parser)
    _add_deployment_flags(parser, "max_queued_requests", takes_several=True)


def _plan(parser: argparse.ArgumentParser) -> None:
    from omni_core.cli import flags

    flags.add_sample_count_flag(parser)
    flags.add_option_flags(parser, "size", "num_frames")
    parser.add_argument(
        "--device-memory", metavar="SIZE", help="Plan for devices of this size, such as 24GiB"
    )
    parser.add_argument("--json", action="store_true", help="Print JSON")
    _add_deployment_flags(parser, takes_several=True)


def _models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON")


def _doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="Print JSON")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="The limit of each self-test")


def _conform(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("backend", nargs="?", metavar="BACKEND", help="The backend to check")
    add("--family", metavar="NAME", help="Check this model family, in place of a backend")
    add("--model", action="append", default=[], metavar="MODEL", help="Check its stage on it too")
    add("--stand-in", action="store_true", help="Use the stand-in in its tests, not its device")
    add("--stand-in-file", metavar="FILE", help="Use the stand-in in this file")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="The limit of a stage's call")
    add("--json", action="store_true", help="Print JSON, with the table on stderr")


def _bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suite",
        nargs="?",
        default="all",
        metavar="SUITE",
        help="all (default): unet, vae, attention and the families' own; accuracy; device; "
        "blocks; sd-unet; host-time; embeddings; "
        "memory: offload, tiling, tiling-large, plan; "
        "pipelines: text, structured, voice, batching, joining, hand-off; "
        "serving: served, crowd, soak; "
        "scaling: replicas, routing, ulysses, allgather, ray; "
        "families: family-NAME for each",
    )
    add("--rounds", type=int, metavar="N", help="How many timed runs of each (default: by case)")
    add(
        "--peers",
        metavar="A,B",
        help="Any of compile, openvino and onnxruntime, or none (default: all)",
    )
    add("--json", action="store_true", help="Print JSON, with the table on stderr")
