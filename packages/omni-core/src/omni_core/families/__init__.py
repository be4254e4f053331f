"""The model families that ship with omni. Each is a plugin, and is named only in its folder."""
