"""What crosses a network between our processes is data, and is never unpickled."""

import io
import json
import pickle
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from PIL import Image

import omni_core
from omni_core.api import Audio, OmniError, Request, Text, Video
from omni_core.mesh import serialization
from omni_core.mesh.serialization import NotDataError, decode, encode
from omni_core.plugin import Family
from omni_core.plugin.families import InstalledFamily
from omni_core.runtime.executors.base import ExecutorTask
from support import plugin_source


class Touches:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@dataclass
class Callback:
    def __call__(self):
        pass


def passed(value, apart_from=64):
    message, apart = encode(value, apart_from)
    return decode(message, [buffer.copy() for buffer in apart])


def test_plain_values_and_records_keep_their_types():
    options = {"a": (1, [2.5, None, True], {3}), 4: b"\0" * 99, "text": "\ud800é", "big": 2**70}
    options |= {"inf": float("inf"), "path": Path("a/b"), "size": torch.Size([2]), "empty": b""}
    task = ExecutorTask(
        request=Request(seed=1, options=options), connector_readers={1: (Text, Audio)}
    )
    assert repr(passed(task)) == repr(task)
    assert passed(io.BytesIO(b"abc")).read() == b"abc"
    assert repr(passed(np.float32(0.1))) == repr(np.float32(0.1))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (40, 30)])
def test_arrays_and_tensors_are_exact_and_writable(shape):
    tensor = torch.randn(shape).bfloat16().t()
    output = passed(Transformer2DModelOutput(sample=tensor))
    assert type(output) is Transformer2DModelOutput
    assert output.sample.dtype == torch.bfloat16
    assert torch.equal(output[0].add_(0), tensor)
    array = tensor.float().numpy().astype(">f4")
    np.testing.assert_array_equal(copy := passed(array), array, strict=True)
    assert copy.flags.writeable


def test_pictures_keep_their_palette_and_metadata():
    picture = Image.effect_noise((20, 10), 50).convert("RGB").quantize(8)
    picture.save(file := io.BytesIO(), "png", transparency=2, dpi=(72, 72))
    opened = Image.open(file)
    (frame,) = passed(Video(sample=0, frames=[opened], fps=8)).frames
    assert frame.convert("RGBA").tobytes() == opened.convert("RGBA").tobytes()
    assert frame.info == opened.info


@pytest.mark.parametrize("value", [print, Path, Callback(), Touches("a"), np.array([None])])
def test_what_is_not_data_is_refused_by_its_sender(value):
    with pytest.raises(NotDataError, match="is not plain data"):
        encode({"option": value})


@pytest.mark.parametrize(
    "tree",
    [
        ["record", "subprocess:Popen", []],
        ["record", f"{__name__}:Callback", []],
        ["kind", "os:system"],
        ["kind", "this:s"],  # Importing that module prints a poem.
        ["array", "O", [0], [0, 0]],
        ["unknown"],
    ],
)
def test_a_message_that_names_anything_but_data_is_refused(tree, capsys):
    text = json.dumps(tree).encode()
    with pytest.raises(OmniError, match="cannot be read"):
        decode(struct.pack("<Q", len(text)) + text)
    assert not capsys.readouterr().out


def _hear_a_pickle(ranks, path):
    """The second rank's messages are pickles, framed as torch's collectives for objects do."""
    group, value = ranks.control, Touches(path)
    assert group.all_gather_values({"rank": "x" * group.rank}) == [{"rank": ""}, {"rank": "x"}]
    assert group.broadcast_value(1, (group.rank,)) == (1,)
    if group.rank == 1:
        dist.broadcast_object_list([value], 1, group.process_group)
        return
    with pytest.raises(OmniError, match="cannot be read"):
        group.broadcast_value(1, None)


ADDED_CHUNK = """
from omni_core.api import Chunk
class Added(Chunk): pass
"""


@pytest.mark.parametrize("brought_by", ["family", "backend", "nobody"])
def test_only_a_package_that_brings_a_stage_is_imported_for_its_chunk_class(
    brought_by, tmp_path, monkeypatch, install_plugin
):
    package = f"chunks_of_{brought_by}"
    (tmp_path / f"{package}.py").write_text(ADDED_CHUNK)
    monkeypatch.syspath_prepend(tmp_path)
    stages = {"text": f"{package}:Stage"}
    if brought_by == "backend":
        install_plugin("staged", plugin_source("staged", stages=repr(stages)))
    elif brought_by == "family":
        family = InstalledFamily(Family(name="a", contract="1.0", title="A", stages=stages), "a")
        monkeypatch.setattr(serialization, "installed_families", lambda: [family])
    text = json.dumps(["kind", f"{package}:Added"]).encode()
    message = struct.pack("<Q", len(text)) + text
    if brought_by == "nobody":
        with pytest.raises(OmniError, match="no Chunk class named"):
            decode(message)
        assert package not in sys.modules
    else:
        assert decode(message) is sys.modules[package].Added


def test_a_rank_refuses_a_pickle_from_its_peer(two_ranks, tmp_path):
    two_ranks.run(_hear_a_pickle, tmp_path / "touched", vae=2)
    assert not (tmp_path / "touched").exists()


def test_the_ray_wire_and_mooncake_refuse_a_pickle(tmp_path):
    from omni_core.runtime.connectors.mooncake import MooncakeConnector
    from omni_core.runtime.executors.cluster.wire import unpack

    message = pickle.dumps(Touches(tmp_path / "touched"))
    connector = object.__new__(MooncakeConnector)  # A small chunk needs no engine.
    for receive in (unpack, lambda message: connector.get((message, None))):
        with pytest.raises(OmniError, match="cannot be read"):
            receive(message)
    assert not (tmp_path / "touched").exists()


def test_only_the_channel_to_a_workers_own_socket_pair_unpickles():
    root = Path(omni_core.__file__).parent
    signs = (
        "pickle.load",
        "Unpickler",
        "from pickle import load",
        "_object_list(",
        "gather_object(",
    )
    users = [path for path in root.rglob("*.py") if any(s in path.read_text() for s in signs)]
    assert users == [root / "mesh/channel.py"]
    nesting = {path for path in root.rglob("*.py") if "unpickle_nested" in path.read_text()}
    assert nesting == {root / "mesh/channel.py", root / "runtime/executors/messages.py"}
