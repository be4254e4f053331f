"""Decides, call by call, whether a VAE that declares its steps runs whole, in bands or in tiles."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError, Platform
from omni_core.config.tiling import Tiling
from omni_core.internals.torch_modules import has_custom_convolution
from omni_core.internals.vae import SAMPLE_METHODS
from omni_core.kernels.vae import is_in_vae_call
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh
from omni_core.vae.adapters import StepwiseAdapter
from omni_core.vae.bands import BandKernels, BandRunner
from omni_core.vae.chain import Chain, causal_chunks
from omni_core.vae.layout import blended_overlap
from omni_core.vae.method import (
    STREAMS_TO_FIT,
    TilingMethod,
    VaeMemory,
    choose_method,
    costs_of,
    decoded_bytes,
)
from omni_core.vae.notices import report_approximate_tiles
from omni_core.vae.passes import Pass, passes_of
from omni_core.vae.router import is_router_method, router_of, run_operator
from omni_core.vae.storage import Storage
from omni_core.vae.tiler import decode_frames, run_blended, run_tiled
from omni_core.vae.verifier import Verifier
from omni_core.weights.memory.free import HOST, free_on_device, free_on_host
from omni_core.weights.memory.heap import trim

log = logging.getLogger("omni_core")

_USABLE = 0.8  # Of free memory, since the costs are estimates.
_HOST_SHARE = 0.5  # Of the host's free memory, for activations that the device has no room for.
_NOT_ONE_GRAPH = "`vae_tiling` reads free memory. Compile `vae.decoder`, or drop `fullgraph`."


class StepwiseTiler:
    """Stands in for the inner encode and decode methods of a VAE with a `StepwiseAdapter`.

    A VAE kernel gets whatever runs whole, and each tile where tiles are approximate anyway. It is
    passed over for exact bands and exact tiles, which cut the network open.
    """

    def __init__(
        self,
        adapter: StepwiseAdapter,
        tiling: Tiling,
        platform: Platform,
        kernels: BandKernels,
        ranks: Mesh,
        calls: Counter[str],
    ) -> None:
        """`calls` receives a description of how each call ran."""
        self.room: VaeMemory | None = None
        """What a plan leaves for the VAE's work. Without one, free memory decides."""
        self._adapter = adapter
        self._vae = adapter.vae
        self._tiling = tiling
        self._platform = platform
        self._kernels = kernels
        self._ranks = ranks
        self._calls = calls
        self._previous_methods = {name: vars(self._vae).get(name) for name in SAMPLE_METHODS}
        self._verifier = Verifier(self._run_unrouted, self._from_each_rank, kernels)

    def install(self) -> None:
        """Replaces the instance's methods, and turns diffusers' own tiles off."""
        vars(self._vae)[SAMPLE_METHODS.encode] = self.encode
        vars(self._vae)[SAMPLE_METHODS.decode] = self.decode
        self._keep_library_tiles_off()

    def encode(self, x: Tensor) -> Any:
        """Stands in for the VAE's inner encode."""
        output = self._run(x, decodes=False)
        return self._whole_method(decodes=False)(x) if output is None else output

    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        """Stands in for the VAE's inner decode."""
        from diffusers.models.autoencoders.vae import DecoderOutput

        output = self._run(z, decodes=True)
        if output is None:
            return self._whole_method(decodes=True)(z, return_dict=return_dict)
        return DecoderOutput(sample=output) if return_dict else (output,)

    def decode_frames(self, latents: Tensor) -> Iterator[Tensor]:
        """Decodes one video, and gives it a few frames at a time."""
        chain = self._verified(self._adapter.chain(decodes=True), latents)
        room = self._agreed_room(chain, latents, output_bytes=0)
        _, method = self._choose(chain, None, latents, room)
        self._check_tileable(chain, method)
        fits_whole = method.peak_bytes + _output_bytes(chain, latents) <= room.usable
        if method.tile is None and fits_whole and self._kernel_takes(chain, latents):
            self._record("decoded", chain, method)
            video = self._run_whole(latents, decodes=True)
            return iter(causal_chunks(video, chain.geometry.temporal))
        self._pass_over_kernel(chain, latents, method.reason_to_skip_kernel() or STREAMS_TO_FIT)
        self._record("decoded frame by frame", chain, method)
        return decode_frames(chain, method.layout, latents, self._ranks.vae)

    @torch.compiler.disable(reason=_NOT_ONE_GRAPH)  # type: ignore[untyped-decorator]
    def _run(self, x: Tensor, decodes: bool) -> Tensor | None:
        """Runs a batch sample by sample. Returns None if the caller should run it in one piece."""
        if is_in_vae_call() or x.ndim != (5 if self._adapter.is_video else 4) or not x.numel():
            return None
        chain, together, method = self._plan_call(x, decodes)
        places: set[str] = set()
        samples = []
        if method.tile or not together:
            samples = [self._run_sample(chain, method, sample, places) for sample in x.split(1)]
        verb = "decoded" if decodes else "encoded"
        self._record(verb if together else f"{verb} one by one", chain, method, places)
        if not samples:
            return None
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _plan_call(self, x: Tensor, decodes: bool) -> tuple[Chain, bool, TilingMethod]:
        """Returns the chain to run, whether the batch runs together, and how each sample does."""
        chain = self._adapter.chain(decodes)
        room = self._agreed_room(chain, x, _output_bytes(chain, x))
        together, method = self._choose(chain, passes_of(self._vae, chain), x, room)
        self._check_tileable(chain, method)
        if method.bands is not None and self._records_gradients(x):
            # Autograd would keep every band, so they would save nothing.
            return chain, True, TilingMethod(peak_bytes=0)
        if method.bands is not None and not self._verifier.bands_match(chain, method.bands, x):
            together, method = self._choose(chain, None, x, room)
        if method.layout is not None:
            chain = self._verified(chain, x)  # An opaque chain has other costs, so choose again.
            together, method = self._choose(chain, None, x, room)
        if method.layout is not None and method.is_approximate:
            side = method.layout.tile * chain.input_scale
            if self._kernel_takes(chain, x[:1, ..., :side, :side]):
                method = replace(method, tiles_on_kernel=True)
        return chain, together, method

    def _run_sample(
        self, chain: Chain, method: TilingMethod, x: Tensor, places: set[str]
    ) -> Tensor:
        """Runs one sample, and adds to `places` where its activations waited."""
        if method.tile is None:
            return self._run_whole(x, chain.decodes)
        if method.layout is not None and method.tiles_on_kernel:
            tile = method.layout.tile
            overlap = blended_overlap(self._tiling, chain.geometry.spatial, tile)
            stock = partial(self._run_unrouted, decodes=chain.decodes)
            run_tile = partial(run_operator, self._vae, chain.decodes, stock=stock)
            return run_blended(run_tile, chain, tile, overlap, x, self._ranks.vae)
        if method.layout is not None:
            side = method.layout.tile * chain.input_scale
            self._pass_over_kernel(chain, x[..., :side, :side], method.reason_to_skip_kernel())
            return run_tiled(chain, method.layout, x, self._ranks.vae)
        assert method.bands is not None
        self._pass_over_kernel(chain, x, method.reason_to_skip_kernel())
        host_bytes = 0.0
        if self._platform.device() != HOST:
            host_bytes = _HOST_SHARE * free_on_host() / self._ranks.control.size
        group = self._ranks.vae if method.ranks > 1 else RankGroup()
        with closing(Storage(method.bands.resident_bytes, host_bytes)) as storage:
            output = BandRunner(method.bands, self._kernels, storage, group).run(x, chain)
        places |= storage.places
        return output

    def _agreed_room(self, chain: Chain, x: Tensor, output_bytes: int) -> VaeMemory:
        """Returns the room of the rank that has least, so that all choose the same method."""
        trim()  # Give back what the denoiser has freed.
        room = self.room
        if room is None:
            free = free_on_host() if x.is_cpu else free_on_device(self._platform)
            room = VaeMemory(usable=_USABLE * free - output_bytes, reserve=(1 - _USABLE) * free)
        usable, reserve = min(self._from_each_rank(chain, [room.usable, room.reserve]))
        return VaeMemory(usable=usable, reserve=reserve)

    def _choose(
        self, chain: Chain, passes: list[Pass] | None, x: Tensor, room: VaeMemory
    ) -> tuple[bool, TilingMethod]:
        """Returns whether the batch runs together, and how each sample does."""
        size = tuple(x.shape[2:])
        if not chain.decodes:
            frames = map(chain.geometry.latent_frames, size[:-2])
            size = (*frames, *(side // chain.geometry.spatial for side in size[-2:]))
        costs = costs_of(chain, size, x.dtype, self._platform)
        on_cpu = self._platform.device_type == "cpu"
        method = choose_method(costs, passes, self._tiling, room, self._ranks.vae.size, on_cpu)
        fits = method.tile is None and method.peak_bytes * len(x) <= room.usable
        return len(x) == 1 or fits or not self._tiling.tiles, method

    def _kernel_takes(self, chain: Chain, x: Tensor) -> bool:
        """Returns whether a VAE kernel would take this input, on every rank."""
        router = router_of(self._vae)
        if router is None or not router.has_kernels(chain.decodes, x):
            return False
        takes_it = not router.choose(chain.decodes, x).is_reference
        return all(self._from_each_rank(chain, takes_it))

    def _pass_over_kernel(self, chain: Chain, x: Tensor, reason: str | None) -> None:
        router = router_of(self._vae)
        if router is not None:
            # If the method gives no reason, and a kernel takes this input, another rank refused it.
            router.pass_over(chain.decodes, x, reason or "another rank cannot use it")

    def _records_gradients(self, x: Tensor) -> bool:
        tensors = (x, *self._vae.parameters())
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def _from_each_rank(self, chain: Chain, value: Any) -> list[Any]:
        """Returns every rank's value if the ranks must agree, and otherwise this rank's alone.

        They must if they share the tiles, or if they encode the latents that all will denoise.
        """
        must_agree = self._ranks.vae.size > 1 or not chain.decodes
        return self._ranks.control.all_gather_values(value) if must_agree else [value]

    def _run_whole(self, x: Tensor, decodes: bool) -> Tensor:
        return _as_tensor(self._whole_method(decodes)(x))

    def _run_unrouted(self, x: Tensor, decodes: bool) -> Tensor:
        """Runs a sample whole, on the library's method or the user's, and never on a VAE kernel."""
        return _as_tensor(self._whole_method(decodes, routed=False)(x))

    def _whole_method(self, decodes: bool, routed: bool = True) -> Any:
        """Returns the method that the instance had before tiling."""
        self._keep_library_tiles_off()
        name = SAMPLE_METHODS.of(decodes)
        method = self._previous_methods[name]
        if method is None or (is_router_method(method) and not routed):
            return partial(getattr(type(self._vae), name), self._vae)
        return method

    def _keep_library_tiles_off(self) -> None:
        """Turns off diffusers' tiles, which change the picture. Users can enable them any time."""
        if self._tiling.tiles:
            self._vae.use_tiling = False

    def _check_tileable(self, chain: Chain, method: TilingMethod) -> None:
        if method.tile is None:
            return
        name = SAMPLE_METHODS.of(chain.decodes)
        previous_method = self._previous_methods[name]
        if previous_method is not None and not is_router_method(previous_method):
            raise InputError(f"This VAE's `{name}` was replaced, so it cannot be tiled.")
        for layer in self._vae.modules():
            # People make seamless textures in either of these two ways.
            if getattr(layer, "padding_mode", "") == "circular" or has_custom_convolution(layer):
                raise InputError("This VAE wraps around, which tiles cannot. Turn tiling off.")

    def _verified(self, chain: Chain, x: Tensor) -> Chain:
        """Returns the chain, or an opaque one if its steps do not give what the VAE does."""
        if chain.is_opaque or self._verifier.steps_match(chain, x):
            return chain
        return self._adapter.chain(chain.decodes, opaque=True)

    def _record(
        self, verb: str, chain: Chain, method: TilingMethod, places: Collection[str] = ()
    ) -> None:
        how = f"{verb} {method.describe()}"
        if method.ranks > 1:
            how += f", over {method.ranks} ranks"
        if method.tiles_on_kernel:
            how += ", blended, since a kernel takes each tile whole"
        elif method.tile is not None and chain.is_opaque:
            how += ", blended, since its network is not the stock one"
        elsewhere = [place for place in ("host", "disk") if place in places]
        if elsewhere:
            how += f", with activations on the {' and the '.join(elsewhere)}"
        if method.ranks > 1 and self._ranks.control.rank == 0 and how not in self._calls:
            log.info("The VAE %s.", how)
        self._calls[how] += 1
        if method.is_approximate and self._tiling.tile is None:
            report_approximate_tiles(self._vae, is_modified=True, for_ranks=method.ranks > 1)


def _output_bytes(chain: Chain, x: Tensor) -> int:
    """Returns the size of a decoder's output. An encoder's is negligible."""
    return decoded_bytes(chain.geometry, x[:, 0].numel(), x.itemsize) if chain.decodes else 0


def _as_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output.sample
    return tensor
