"""Keeps a model's weights off the device while they are not needed.

`strategies` chooses and installs any `OffloadStrategy`. `module` and `layer` are omni's two.
"""
