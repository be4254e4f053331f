"""Edits a Piper voice's ONNX graph, so that it can be seeded, slowed down and run in two halves.

A voice is a VITS model. Its encoder gives each phoneme a duration, and draws a latent for each
frame. Its decoder, a flow and a vocoder, turns latents into samples. Nodes are found by their
operators and never by their names, which depend on the version of torch that exported the voice.
"""

from typing import Any

from omni_core.plugin.errors import InputError

NOISE_LENGTH = 262139  # A prime, so that no two channels line up when it is read round again.
STRETCH_INPUT = "stretch"


def split_voice(model: Any) -> tuple[bytes, bytes, list[str]]:
    """Returns a voice's encoder and decoder, and the names of the encoder's inputs for noise.

    The encoder's outputs are the durations and then the decoder's inputs, the latents first.
    """
    from onnx import TensorProto, helper

    graph = model.graph
    latents = _find_latents(graph)
    durations = helper.make_tensor_value_info(_stretch_durations(graph), TensorProto.FLOAT, None)
    noise_inputs = _take_noise_as_input(graph)

    after_latents = {latents}
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    crossing = {latents: None}  # It is an ordered set.
    for node in graph.node:
        if after_latents.intersection(node.input):
            after_latents.update(node.output)
            needed = set(node.input) - after_latents - constants
            crossing.update(dict.fromkeys(sorted(needed)))
        elif constants.issuperset(node.input):
            constants.update(node.output)
    # Besides the latents, these are their mask and what the speaker adds to each layer.
    between = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in crossing]
    encoder = _subgraph(model, graph.input, [durations, *between])
    decoder = _subgraph(model, between, graph.output[:1])
    return encoder, decoder, noise_inputs


def _subgraph(model: Any, inputs: Any, outputs: Any) -> bytes:
    """Returns a model of only those nodes and weights that lead from the inputs to the outputs."""
    from onnx import helper

    given = {value.name for value in inputs}
    needed = {value.name for value in outputs}
    nodes = []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) - given:
            nodes.append(node)
            needed.update(node.input)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    graph = helper.make_graph(nodes[::-1], model.graph.name, inputs, outputs, weights)
    part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return bytes(part.SerializeToString())


def _find_latents(graph: Any) -> str:
    """Returns the name of `mean + noise * deviation`, where the noise is the last to be drawn."""
    noisy: set[str] = set()
    latents = None
    for node in graph.node:
        if node.op_type.startswith("Random"):
            noisy, latents = set(node.output), None
        elif latents is None and noisy.intersection(node.input):
            noisy.update(node.output)
            if node.op_type == "Add":
                latents = node.output[0]
    if latents is None:
        raise InputError("it is not a VITS model, as Piper's voices are")
    return str(latents)


def _stretch_durations(graph: Any) -> str:
    """Multiplies the phonemes' durations in whole frames by a new input, and names the product.

    Piper's own `length_scale` comes before the rounding, so doubling it does not halve the speed.
    """
    from onnx import TensorProto, helper

    [(index, rounding)] = [item for item in enumerate(graph.node) if item[1].op_type == "Ceil"]
    durations = rounding.output[0]
    rounding.output[0] = f"{durations}.rounded"
    graph.input.append(helper.make_tensor_value_info(STRETCH_INPUT, TensorProto.FLOAT, [1]))
    stretch = helper.make_node("Mul", [rounding.output[0], STRETCH_INPUT], [durations])
    graph.node.insert(index + 1, stretch)
    return str(durations)


def _take_noise_as_input(graph: Any) -> list[str]:
    """Makes each random node read a new input, and returns their names.

    ONNX Runtime seeds such a node once for each session. How much noise it needs is known only in
    the middle of a run, so it takes that much from the start of the input, going round if it must.
    """
    from onnx import TensorProto, helper

    make = helper.make_node
    names: list[str] = []
    for index, node in reversed(list(enumerate(graph.node))):
        if not node.op_type.startswith("Random"):
            continue
        is_standard = all(attribute.name == "dtype" for attribute in node.attribute)
        if node.op_type != "RandomNormalLike" or not is_standard:
            raise InputError(f"its node {node.name} draws noise in a way that cannot be seeded")
        name = f"noise{len(names)}"
        like = node.input[0]
        output = node.output[0]
        names.append(name)
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [NOISE_LENGTH]))
        del graph.node[index]
        steps = [
            make("Constant", [], [f"{name}.0"], value_int=0),
            make("Constant", [], [f"{name}.1"], value_int=1),
            make("Constant", [], [f"{name}.length"], value_int=NOISE_LENGTH),
            make("Size", [like], [f"{name}.size"]),
            make("Shape", [like], [f"{name}.shape"]),
            make("Range", [f"{name}.0", f"{name}.size", f"{name}.1"], [f"{name}.count"]),
            make("Mod", [f"{name}.count", f"{name}.length"], [f"{name}.places"]),
            make("Gather", [name, f"{name}.places"], [f"{name}.flat"]),
            make("Reshape", [f"{name}.flat", f"{name}.shape"], [output]),
        ]
        for step in reversed(steps):
            graph.node.insert(index, step)
    return names
