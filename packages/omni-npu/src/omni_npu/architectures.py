"""Tells Ascend's generations apart, by the names that torch_npu gives them."""

# Plain "Ascend910B" is of the first generation. The second starts at "Ascend910B1".
_FIRST_910S = {f"Ascend910{model}" for model in ("A", "B", "ProA", "ProB", "PremiumA")}


def is_first_generation(architecture: str) -> bool:
    """Returns whether a chip is a 310P or a first 910, with no bfloat16 and no fusion attention."""
    return architecture in _FIRST_910S or architecture.startswith("Ascend310P")
