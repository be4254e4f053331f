"""Rescales seeded decoders whose output would otherwise hide a fault."""

import torch


def dimmed(part, layer, factor):
    """Returns the part with one layer's weights scaled, for a VAE whose pixels would saturate."""

    def build():
        model = part()
        with torch.no_grad():
            for parameter in model.get_submodule(layer).parameters():
                parameter *= factor
        return model

    return build


def audible(part):
    """Returns a sound VAE with unit gains and no biases, which would drown its signal."""

    def build():
        model = part()
        for name, parameter in model.named_parameters():
            if name.endswith(("weight_g", "original0")) or parameter.numel() == 1:
                torch.nn.init.constant_(parameter, 0.7)
            elif name.endswith(("bias", "beta", "new_tokens")):
                torch.nn.init.zeros_(parameter)
        return model

    return build
