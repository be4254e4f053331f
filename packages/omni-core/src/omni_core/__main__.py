"""Lets `python -m omni_core` run the `omni` command."""

from omni_core.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
