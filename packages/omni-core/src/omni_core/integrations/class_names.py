"""Names classes as the families' tables do, so that no model library need be imported.

A class of diffusers, or a layer of torch, goes by its bare name, since its module may move between
releases. Any other goes by its module and its name: "my_package.blocks.Block". Names are exact, so
a subclass, which may compute something else, matches no entry of its base.
"""

_STOCK_MODULES = ("torch.nn.modules.", "diffusers.")


def is_stock(cls: type) -> bool:
    """Returns whether the class is one of diffusers', or a layer of torch."""
    return cls.__module__.startswith(_STOCK_MODULES)


def table_name(cls: type) -> str:
    """Returns the name under which a family's table would list this class."""
    if cls.__module__.startswith(_STOCK_MODULES):
        return cls.__name__
    return f"{cls.__module__}.{cls.__name__}"
