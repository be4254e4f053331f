"""Hands a stage's layers to `config.settings`, and names the result by the deploy file's keys."""

from collections.abc import Iterator
from dataclasses import asdict

from omni_core.config.deploy.layers import Layer
from omni_core.config.settings import SPELLINGS, Settings, resolve, variable
from omni_core.config.table import Table
from omni_core.plugin import Backend
from omni_core.plugin.discovery import known_backends
from omni_core.plugin.errors import InputError

CORE = "the core's default"
_ATTENTION = ("attention", "attention_backend", "diffusion_attention_backend")
_VARIABLE = "DIFFUSION_ATTENTION_BACKEND"
READ = frozenset({*SPELLINGS, *_ATTENTION, "enforce_eager"})
"""The keys that this module stands for."""


def resolve_settings(
    layers: list[Layer], backend: Backend, kind: str | None, engine: str | None, command_line: bool
) -> tuple[Settings, Table]:
    diffusion = kind == "diffusion"
    said: dict[str, list[Table]] = {"file": [], "argument": [], "override": []}
    for layer in layers:
        said.get(layer.scope, said["file"]).append(layer.values.only(READ))
    if diffusion and (name := variable(_VARIABLE)):
        said["file"].append(Table.of({"attention": name}, _VARIABLE))
    tables = [table for scope in said.values() for table in scope]
    attention = _take_attention(tables)
    # vLLM has attention backends of its own, and a stage of no kind may turn out to be vLLM's.
    if attention and kind is not None and engine != "vllm":
        place = attention.places["attention"]
        attention.put("attention", _kernel(attention["attention"], backend, place), place)
        said["override"].append(attention)
    skipping = [] if diffusion else ["offload", "max_memory"]
    if any("enforce_eager" in table for table in (*said["argument"], *said["override"])):
        skipping.append("graph_capture")
    eager = _take_eager(tables)
    for index, table in enumerate(tables):
        if isinstance(table.get("dtype"), str) and table["dtype"] == "auto":
            for lower in tables[: index + 1]:
                lower.pop("dtype", None)
    settings = resolve(
        said["argument"][0],
        backend.defaults,
        command_line=command_line and diffusion,
        files=said["file"],
        overrides=said["override"],
        skipping=skipping,
    )
    if settings.was_given("graph_capture"):
        eager = Table.of({"eager": not settings.graph_capture}, settings.sources["graph_capture"])
    values = Table()
    for setting, key, value in _shown(settings, diffusion or kind is None):
        values.put(key, value, settings.sources.get(setting, CORE))
    values.put("enforce_eager", eager.get("eager"), eager.place)
    values.put("attention_backend", attention.get("attention"), attention.place)
    return settings, values


def _take_attention(tables: list[Table]) -> Table:
    found = Table(CORE)
    for table in tables:
        given = {name: table.pop(name) for name in _ATTENTION if name in table}
        for name, value in given.items():
            place = table.places[name]
            if not isinstance(value, str):
                raise InputError(f"`{name}` must be a str, not {value!r}.")
            if any(other != value for other in given.values()):
                names = "` and `".join(given)
                raise InputError(f"{place}: `{names}` disagree. Give only one of them.")
            found = Table.of({"attention": value}, place)
    return found


def _kernel(name: str, backend: Backend, place: str) -> str:
    """Our kernels have small letters, and vLLM-Omni's names capitals."""
    known = known_backends()
    kernels = {"TORCH_SDPA": "reference"} | known.get(backend.name, {}).get("attention", {})
    theirs = {"TORCH_SDPA"}.union(*(entry.get("attention", ()) for entry in known.values()))
    if not name.isupper() and name.upper() not in theirs:
        return name
    if name.upper() not in kernels:
        raise InputError(
            f"{place}: The attention backend {name} has no kernel on {backend.name}. Choose "
            f"{', '.join(kernels)} or a kernel's own name, or leave it out."
        )
    return str(kernels[name.upper()])


def _take_eager(tables: list[Table]) -> Table:
    """`enforce_eager: true` turns graph capture off. False leaves it to the platform."""
    found = Table(CORE)
    for index, table in enumerate(tables):
        if (eager := table.pop("enforce_eager", None)) is None:
            continue
        found = Table.of({"eager": eager}, table.places["enforce_eager"])
        if table.get("graph_capture") is eager:
            raise InputError(
                f"{found.place}: `enforce_eager` and `graph_capture` disagree. Give only one."
            )
        for lower in tables[:index]:
            if lower.get("graph_capture") is False:
                del lower["graph_capture"]
        if eager:
            table.put("graph_capture", False, found.place)
    return found


def _shown(settings: Settings, diffusion: bool) -> Iterator[tuple[str, str, object]]:
    """Each setting, a key that shows it, and that key's value."""
    for name in (
        "dtype",
        "graph_capture",
        "trust_remote_code",
        "allow_pickle",
        "revision",
        "variant",
    ):
        yield name, name, getattr(settings, name)
    if diffusion:
        cache, tiling = settings.cache, settings.vae_tiling
        yield "offload", "offload", settings.offload.mode
        yield "offload", "diffusion_offload_config", settings.offload.compact()
        yield "max_memory", "max_memory", settings.max_memory
        yield "vae_tiling", "vae_tiling", tiling.compact()
        yield "vae_tiling", "vae_use_tiling", tiling.tiles and settings.was_argument("vae_tiling")
        yield "vae_tiling", "vae_use_slicing", tiling.slices
        yield "lora", "lora", [asdict(lora) for lora in settings.lora]
        yield "cache", "cache_backend", cache.backend if cache else "none"
        yield "cache", "cache_config", dict(cache.options) if cache else {}
