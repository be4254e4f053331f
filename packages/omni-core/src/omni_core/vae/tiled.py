"""Puts the tiler behind one VAE instance's `encode` and `decode`."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError, Platform
from omni_core.config.tiling import Tiling
from omni_core.families.minimax_h3 import vae as h3
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh
from omni_core.vae import adapters
from omni_core.vae.bands import BandKernels, BandRunner
from omni_core.vae.chain import Chain
from omni_core.vae.layout import in_latents
from omni_core.vae.method import Method, Room, choose_method, costs_of
from omni_core.vae.notices import report_approximate_tiles
from omni_core.vae.passes import Pass, passes_of
from omni_core.vae.stock_tiles import LastResortTiles
from omni_core.vae.storage import Storage
from omni_core.vae.tiler import decode_frames, run_tiled
from omni_core.vae.verifier import Verifier
from omni_core.weights.memory.free import HOST, free_on_device, free_on_host
from omni_core.weights.memory.heap import trim

log = logging.getLogger("omni_core")

ATTRIBUTE = "_omni_tiled"
RANKS = "_omni_ranks"
"""Set on the VAE of a pipeline that has several ranks."""
_USABLE = 0.8  # Of free memory, since the costs are estimates.
_HOST_SHARE = 0.5  # Of the host's free memory, for activations that the device has no room for.
_NOT_ONE_GRAPH = "`vae_tiling` reads free memory. Compile `vae.decoder`, or drop `fullgraph`."
_METHODS = ("_encode", "_decode", "_stitch_tiles", "_encode_clip", "_decode_clip")
_H3_SIZES = [f"tile_sample_min_{k}{side}" for k in ("", "overlap_") for side in ("height", "width")]


def tiled_of(vae: object) -> "Tiled | None":
    return getattr(getattr(vae, "_orig_mod", vae), "__dict__", {}).get(ATTRIBUTE)


def ranks_of(vae: object) -> Mesh:
    return vars(vae).get(RANKS) or Mesh()


def check(vae: Any, tiling: Tiling, required: bool) -> None:
    """Needs no weights."""
    name, family = type(vae).__name__, adapters.family(vae)
    if family is not None:
        tile, overlap = in_latents(tiling, spatial := adapters.geometry(vae).spatial)
        if family == adapters.H3:
            own = vars(tiled_of(vae)).get("_before", {}) if tiled_of(vae) else vars(vae)
            tile = tile or own[_H3_SIZES[0]] // spatial
            if tile <= (own[_H3_SIZES[2]] // spatial if overlap is None else overlap):
                raise InputError(
                    f"{name}'s tiles would be no larger than their overlap. Give both."
                )
            if overlap == 0:
                raise InputError(f"{name} needs an overlap of at least {spatial} pixels.")
    elif tiling.tile or tiling.overlap is not None or tiling.seamless:
        raise InputError(
            f"{name} declares no geometry, so its tiles cannot be chosen. Use `vae_tiling=True` "
            "(--vae-use-tiling) for its own tiling."
        )
    elif required and tiling.tiles and not hasattr(vae, "use_tiling"):
        raise InputError(f"{name} cannot be tiled. Leave `vae_tiling` and its flags out.")
    elif tiling.slices and not hasattr(vae, "use_slicing"):
        raise InputError(f"{name} cannot slice batches. Leave `vae_use_slicing` out.")


class Tiled:
    def __init__(
        self, vae: Any, tiling: Tiling, platform: Platform, kernels: BandKernels, requested: bool
    ) -> None:
        """`requested` says that the user turned tiling on, where otherwise the plan did."""
        self.vae, self.tiling, self.platform, self.requested = vae, tiling, platform, requested
        self._kernels = kernels
        self._room: Room | None = None
        self._last_resort: LastResortTiles | None = None
        self.family = adapters.family(vae)
        self.ranks = ranks_of(vae)
        self.calls: Counter[str] = Counter()
        names = (*_METHODS, *_H3_SIZES, "use_tiling", "use_slicing")
        self._before = {name: vars(vae)[name] for name in names if name in vars(vae)}
        self._verifier = Verifier(self._stock, self._each, kernels)

    def set_room(self, room: Room | None) -> None:
        """Takes what a plan leaves for the VAE's work. Without one, free memory decides."""
        self._room = room
        if self._last_resort is not None:
            self._last_resort.room = room or Room(usable=math.inf, reserve=0)

    def install(self) -> None:
        vae, tiling = self.vae, self.tiling
        vars(vae)[ATTRIBUTE] = self
        if self.family == adapters.H3:
            spatial = adapters.geometry(vae).spatial
            tile, overlap = (n and n * spatial for n in in_latents(tiling, spatial))
            if tiling.tiles and self.requested:
                vae.enable_tiling(tile, tile, overlap, overlap)
            if tiling.seamless:
                vae._stitch_tiles = h3.stitch
            if (team := self.ranks.vae).size > 1:
                vae._encode_clip = partial(h3.clip_over, team, vae, False)
                vae._decode_clip = partial(h3.clip_over, team, vae, True)
        elif self.family is not None:
            vae._encode, vae._decode = self.encode, self.decode
            vae.use_tiling = vae.use_tiling and not tiling.tiles
        elif tiling.tiles and not self.requested:
            self._last_resort = LastResortTiles(vae, self._record_own_tiles)
            self._last_resort.install()
        elif tiling.tiles and hasattr(vae, "use_tiling"):
            vae.enable_tiling()
        has_own_tiles = self.family in (None, adapters.H3) and getattr(vae, "use_tiling", False)
        own_slices = tiling.tiles and has_own_tiles
        if (tiling.slices or own_slices) and hasattr(vae, "use_slicing"):
            vae.use_slicing = True

    def remove(self) -> None:
        if self._last_resort is not None:
            self._last_resort.remove()
        for name in (*_METHODS, ATTRIBUTE):
            vars(self.vae).pop(name, None)
        vars(self.vae).update(self._before)

    def describe(self) -> str:
        if self.family in (None, adapters.H3) and not self.calls:
            blend = ", blended seamlessly" if self.tiling.seamless else ""
            blend += self._over_ranks
            return f"its own tiles{blend}" if getattr(self.vae, "use_tiling", 0) else "no tiles"
        return "; ".join(f"{how} ({n}x)" for how, n in self.calls.items()) or "no calls yet"

    @property
    def _over_ranks(self) -> str:
        return f", over {self.ranks.vae.size} ranks" if self.ranks.vae.size > 1 else ""

    def encode(self, x: Tensor) -> Any:
        output = self._run(x, False)
        return self._own("_encode")(x) if output is None else output

    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        if (output := self._run(z, True)) is None:
            return self._own("_decode")(z, return_dict=return_dict)
        return DecoderOutput(sample=output) if return_dict else (output,)

    def frames(self, z: Tensor) -> Iterator[Tensor]:
        """Decodes one video, a few frames at a time."""
        if hook := getattr(self.vae, "_hf_hook", None):
            hook.pre_forward(self.vae)
        if self.family == adapters.H3:
            return h3.decode_frames(self.vae, z.to(self.vae.post_quant_conv.weight.dtype))
        chain = self._checked(adapters.chain_of(self.vae, True), z)
        _, method = self._choose(chain, None, z, self._agreed_room(chain, z, output=0))
        self._check_tileable(chain, method)
        self._record("decoded frame by frame", chain, method)
        return decode_frames(chain, method.layout, z, self.ranks.vae)

    @torch.compiler.disable(reason=_NOT_ONE_GRAPH)  # type: ignore[untyped-decorator]
    def _run(self, x: Tensor, decodes: bool) -> Tensor | None:
        """None if the stock method is to run."""
        chain, verb = adapters.chain_of(self.vae, decodes), "decoded" if decodes else "encoded"
        if x.ndim != 4 + chain.is_video or not x.numel():
            return None
        geometry, passes = chain.geometry, passes_of(self.vae, chain)
        pixels = x[:, 0].numel() * geometry.spatial**2 * geometry.temporal * decodes
        room = self._agreed_room(chain, x, output=2 * 3 * pixels * x.itemsize)
        together, method = self._choose(chain, passes, x, room)
        self._check_tileable(chain, method)
        if method.bands is not None and self._records_gradients(x):
            # Autograd would keep every band, so they would save nothing.
            together, method = True, Method(peak_bytes=0)
        if method.bands is not None and not self._verifier.bands_match(chain, method.bands, x):
            together, method = self._choose(chain, None, x, room)
        if method.layout is not None:
            chain = self._checked(chain, x)
            together, method = self._choose(chain, None, x, room)

        places: set[str] = set()
        samples = []
        if method.tile or not together:
            samples = [self._run_one(chain, method, sample, places) for sample in x.split(1)]
        self._record(verb if together else f"{verb} one by one", chain, method, places)
        if not samples:
            return None
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _run_one(self, chain: Chain, method: Method, x: Tensor, places: set[str]) -> Any:
        """Adds to `places` where activations waited."""
        if method.layout is not None:
            return run_tiled(chain, method.layout, x, self.ranks.vae)
        if method.bands is None:
            return self._stock(x, chain.decodes)
        host_bytes = 0.0
        if self.platform.device() != HOST:
            host_bytes = _HOST_SHARE * free_on_host() / self.ranks.control.size
        team = self.ranks.vae if method.ranks > 1 else RankGroup()
        with closing(Storage(method.bands.resident_bytes, host_bytes)) as storage:
            output = BandRunner(method.bands, self._kernels, storage, team).run(x, chain)
        places |= storage.places
        return output

    def _agreed_room(self, chain: Chain, x: Tensor, output: int) -> Room:
        trim()  # What the denoiser has freed.
        room = self._room
        if room is None:
            free = free_on_host() if x.is_cpu else free_on_device(self.platform)
            room = Room(usable=_USABLE * free - output, reserve=(1 - _USABLE) * free)
        usable, reserve = min(self._each(chain, [room.usable, room.reserve]))
        return Room(usable=usable, reserve=reserve)

    def _choose(
        self, chain: Chain, passes: list[Pass] | None, x: Tensor, room: Room
    ) -> tuple[bool, Method]:
        """Whether the batch runs together, and how each sample does."""
        size, geometry = tuple(x.shape[2:]), chain.geometry
        if not chain.decodes:
            frames = map(geometry.latent_frames, size[:-2])
            size = (*frames, *(side // geometry.spatial for side in size[-2:]))
        costs = costs_of(chain, size, x.dtype, self.platform)
        on_cpu = self.platform.device_type == "cpu"
        method = choose_method(costs, passes, self.tiling, room, self.ranks.vae.size, on_cpu)
        fits = method.tile is None and method.peak_bytes * len(x) <= room.usable
        return len(x) == 1 or fits or not self.tiling.tiles, method

    def _records_gradients(self, x: Tensor) -> bool:
        tensors = (x, *self.vae.parameters())
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def _each(self, chain: Chain, value: Any) -> list[Any]:
        """From all the ranks, if they share the tiles, or must denoise the same latents."""
        must_agree = self.ranks.vae.size > 1 or not chain.decodes
        return self.ranks.control.each(value) if must_agree else [value]

    def _stock(self, x: Tensor, decodes: bool) -> Any:
        return self._own("_decode")(x).sample if decodes else self._own("_encode")(x)

    def _own(self, name: str) -> Any:
        """The method that the instance had."""
        self.vae.use_tiling &= not self.tiling.tiles  # Its user may have enabled it since.
        return self._before.get(name) or partial(getattr(type(self.vae), name), self.vae)

    def streams(self) -> bool:
        """Whether `frames` gives what the instance's `decode` would."""
        stock = type(self.vae).decode.__module__.startswith("diffusers.")
        replaced = "decode" in vars(self.vae) or "_decode" in self._before
        return self.tiling.tiles and adapters.streams(self.vae) and stock and not replaced

    def _check_tileable(self, chain: Chain, method: Method) -> None:
        if method.tile is None:
            return
        if (name := "_decode" if chain.decodes else "_encode") in self._before:
            raise InputError(f"This VAE's `{name}` was replaced, so it cannot be tiled.")
        for layer in self.vae.modules():
            if getattr(layer, "padding_mode", "") == "circular" or "_conv_forward" in vars(layer):
                raise InputError("This VAE wraps around, which tiles cannot. Turn tiling off.")

    def _checked(self, chain: Chain, x: Tensor) -> Chain:
        """The chain, or an opaque one if its steps do not give what the VAE does."""
        if chain.is_opaque or self._verifier.steps_match(chain, x):
            return chain
        return adapters.chain_of(self.vae, chain.decodes, True)

    def _record(
        self, verb: str, chain: Chain, method: Method, places: Collection[str] = ()
    ) -> None:
        if method.tile is None:
            self.calls[f"{verb} whole"] += 1
            return
        how = f"{verb} {method.describe()}{self._over_ranks if method.ranks > 1 else ''}"
        if chain.is_opaque:
            how += ", blended, since its network is not the stock one"
        if elsewhere := [place for place in ("host", "disk") if place in places]:
            how += f", with activations on the {' and the '.join(elsewhere)}"
        if method.ranks > 1 and not self.ranks.control.rank and how not in self.calls:
            log.info("The VAE %s.", how)
        self.calls[how] += 1
        if method.is_approximate and self.tiling.tile is None:
            report_approximate_tiles(self.vae, is_modified=True, for_ranks=method.ranks > 1)

    def _record_own_tiles(self, decodes: bool, sliced: bool, tiled: bool) -> None:
        verb = ("decoded" if decodes else "encoded") + (" one by one" if sliced else "")
        self.calls[f"{verb} approximately in its own tiles" if tiled else f"{verb} whole"] += 1
        if tiled:
            report_approximate_tiles(self.vae, is_modified=False, for_ranks=False)
