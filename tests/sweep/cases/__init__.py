"""The sweep's cases. Each module here has a list, `CASES`."""

import pkgutil
from importlib import import_module


def all_cases():
    """Returns every case, in the order of their pipelines' names."""
    modules = [
        import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return sorted((case for module in modules for case in module.CASES), key=lambda case: case.name)
