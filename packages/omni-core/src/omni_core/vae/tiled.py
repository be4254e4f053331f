"""Puts the tiler behind one VAE instance's `encode` and `decode`."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError, Platform
from omni_core.config.tiling import Tiling
from omni_core.memory.free import free_on_device, free_on_host
from omni_core.memory.heap import trim
from omni_core.ranks.world import Ranks
from omni_core.vae import families, h3
from omni_core.vae.chain import Chain, start_whole
from omni_core.vae.layout import Costs, Layout, in_latents
from omni_core.vae.tiler import decode_frames, run_tiled

log = logging.getLogger("omni_core")

ATTRIBUTE = "_omni_tiled"
RANKS = "_omni_ranks"
"""Set on the VAE of a pipeline that has several ranks."""
_TOLERANCE = 0.02  # Wide enough for TF32. Code that differs is wrong by far more.
_USABLE = 0.8  # Of free memory, since the costs are estimates.
_NOT_ONE_GRAPH = "`vae_tiling` reads free memory. Compile `vae.decoder`, or drop `fullgraph`."
_METHODS = ("_encode", "_decode", "_stitch_tiles", "_encode_clip", "_decode_clip")
_H3_SIZES = [f"tile_sample_min_{k}{side}" for k in ("", "overlap_") for side in ("height", "width")]


def tiled_of(vae: object) -> "Tiled | None":
    return getattr(getattr(vae, "_orig_mod", vae), "__dict__", {}).get(ATTRIBUTE)


def ranks_of(vae: object) -> Ranks:
    return vars(vae).get(RANKS) or Ranks()


def costs_of(chain: Chain, latents: tuple[int, ...], dtype: torch.dtype, on: Platform) -> Costs:
    fused = any(k.operator == "convolution" and dtype in k.limits.dtypes for k in on.kernels())
    frames, height, width = (1, *latents)[-3:]
    return Costs(chain, (frames, height, width), dtype.itemsize, fused)


def check(vae: Any, tiling: Tiling, required: bool) -> None:
    """Needs no weights."""
    name, family = type(vae).__name__, families.family(vae)
    if family is not None:
        tile, overlap = in_latents(tiling, spatial := families.geometry(vae).spatial)
        if family == families.H3:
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
    room: float | None = None
    """Bytes that a plan leaves for the VAE's work. Otherwise free memory decides."""

    def __init__(self, vae: Any, tiling: Tiling, platform: Platform) -> None:
        self.vae, self.tiling, self.platform = vae, tiling, platform
        self.family = families.family(vae)
        self.ranks = ranks_of(vae)
        self.calls: Counter[str] = Counter()
        names = (*_METHODS, *_H3_SIZES, "use_tiling", "use_slicing")
        self._before = {name: vars(vae)[name] for name in names if name in vars(vae)}
        self._verified: dict[bool, bool] = {}

    def install(self) -> None:
        vae, tiling = self.vae, self.tiling
        vars(vae)[ATTRIBUTE] = self
        if self.family == families.H3:
            spatial = families.geometry(vae).spatial
            tile, overlap = (n and n * spatial for n in in_latents(tiling, spatial))
            if tiling.tiles:
                vae.enable_tiling(tile, tile, overlap, overlap)
            if tiling.seamless:
                vae._stitch_tiles = h3.stitch
            if (team := self.ranks.vae).size > 1:
                vae._encode_clip = partial(h3.clip_over, team, vae, False)
                vae._decode_clip = partial(h3.clip_over, team, vae, True)
        elif self.family is not None:
            vae._encode, vae._decode = self.encode, self.decode
            vae.use_tiling = vae.use_tiling and not tiling.tiles
        elif tiling.tiles and hasattr(vae, "use_tiling"):
            vae.enable_tiling()
        own_slices = tiling.tiles and self.family in (None, families.H3)
        if (tiling.slices or own_slices) and hasattr(vae, "use_slicing"):
            vae.use_slicing = True

    def remove(self) -> None:
        for name in (*_METHODS, ATTRIBUTE):
            vars(self.vae).pop(name, None)
        vars(self.vae).update(self._before)

    def describe(self) -> str:
        if self.family in (None, families.H3):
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
        if self.family == families.H3:
            return h3.decode_frames(self.vae, z.to(self.vae.post_quant_conv.weight.dtype))
        chain = self._checked(families.chain_of(self.vae, True), z)
        _, layout = self._lay_out(chain, z, output=0)
        self._count("decoded frame by frame", chain, layout)
        return decode_frames(chain, layout, z, self.ranks.vae)

    @torch.compiler.disable(reason=_NOT_ONE_GRAPH)  # type: ignore[untyped-decorator]
    def _run(self, x: Tensor, decodes: bool) -> Tensor | None:
        """None if the stock method is to run."""
        chain, verb = families.chain_of(self.vae, decodes), "decoded" if decodes else "encoded"
        if x.ndim != 4 + chain.is_video or not x.numel():
            return None
        geometry = chain.geometry
        pixels = x[:, 0].numel() * geometry.spatial**2 * geometry.temporal * decodes
        output = 2 * 3 * pixels * x.itemsize
        together, layout = self._lay_out(chain, x, output)
        if layout is not None:
            chain = self._checked(chain, x)
            together, layout = self._lay_out(chain, x, output)
        self._count(verb if together else f"{verb} one by one", chain, layout)
        if together and layout is None:
            return None
        samples = [
            self._stock(x, decodes)
            if layout is None
            else run_tiled(chain, layout, x, self.ranks.vae)
            for x in x.split(1)
        ]
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _lay_out(self, chain: Chain, x: Tensor, output: int) -> tuple[bool, Layout | None]:
        """Whether the batch runs together, and in what tiles."""
        size, geometry = tuple(x.shape[2:]), chain.geometry
        if not chain.decodes:
            frames = map(geometry.latent_frames, size[:-2])
            size = (*frames, *(side // geometry.spatial for side in size[-2:]))
        trim()  # What the denoiser has freed.
        room = self.room
        if room is None:
            free = free_on_host() if x.is_cpu else free_on_device(self.platform)
            room = _USABLE * free - output
        room = min(self._each(chain, room))
        costs = costs_of(chain, size, x.dtype, self.platform)
        layout = costs.spread(self.tiling, room, self.ranks.vae.size) if min(size) else None
        fits = layout is None and costs.whole() * len(x) <= room
        return len(x) == 1 or fits or not self.tiling.tiles, layout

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
        return self.tiling.tiles and families.streams(self.vae) and stock and not replaced

    def _checked(self, chain: Chain, x: Tensor) -> Chain:
        """The steps restate stock code, so they are first compared with it on a corner."""
        if (name := "_decode" if chain.decodes else "_encode") in self._before:
            raise InputError(f"This VAE's `{name}` was replaced, so it cannot be tiled.")
        if chain.is_opaque:
            return chain
        if chain.decodes not in self._verified:
            geometry = chain.geometry
            side, frames = (2, 2) if chain.decodes else (2 * geometry.spatial, geometry.frames(2))
            corner = (x[:1, :, :frames] if chain.is_video else x[:1])[
                ..., :side, :side
            ].contiguous()
            expected = self._stock(corner, chain.decodes)
            ours = torch.cat(list(map(start_whole(chain.steps), chain.chunks(corner))), dim=2)
            limit = max(torch.finfo(ours.dtype).eps ** 0.5, _TOLERANCE) * expected.float().norm()
            same = ours.shape == expected.shape and not (ours - expected).norm() > limit
            self._verified[chain.decodes] = all(self._each(chain, same))
        return (
            chain
            if self._verified[chain.decodes]
            else families.chain_of(self.vae, chain.decodes, True)
        )

    def _count(self, verb: str, chain: Chain, layout: Layout | None) -> None:
        if layout is None:
            self.calls[f"{verb} whole"] += 1
            return
        for layer in self.vae.modules():
            if getattr(layer, "padding_mode", "") == "circular" or "_conv_forward" in vars(layer):
                raise InputError("This VAE wraps around, which tiles cannot. Turn tiling off.")
        note = ", blended, since its network is not the stock one" if chain.is_opaque else ""
        if note and not any(note in how for how in self.calls):
            log.warning("The VAE's network is hooked or replaced, so its tiles are less exact.")
        how = f"{verb} in tiles of {layout.tile * chain.geometry.spatial}{self._over_ranks}{note}"
        if self._over_ranks and not self.ranks.control.rank and how not in self.calls:
            log.info("The VAE %s.", how)
        self.calls[how] += 1
