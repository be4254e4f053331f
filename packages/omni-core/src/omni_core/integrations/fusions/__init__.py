"""Holds the patches that run a block's work through omni's operators, for any family.

A family lists the patches for its own blocks in its `fusions` table. Each key names a class, as
`integrations.class_names` describes, and its value is one of these:

- a subclass of `Patch`, usually of `Fusion`, for a block. `GraphReplay` is one, for a whole model;
- a `RotaryReader`, for an attention processor whose RoPE is to be fused into its QK norms;
- a `PatchChildren`, for a module whose work is done by a child of one of torch's classes.
"""
