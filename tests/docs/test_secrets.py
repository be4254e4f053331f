"""A flag shows in `ps`, so no example in the docs gives the server its key as one."""

from omni_core.cli.parser import build_parser
from support import docs


def test_examples_that_serve_other_machines_take_the_key_from_the_variable():
    public = []
    for page, script in docs.blocks("sh"):
        for arguments in docs.commands(script):
            if arguments[0] != "serve":
                continue
            typed = build_parser().parse_args(arguments)
            assert typed.api_key is None, page
            if typed.host == "0.0.0.0":
                public.append(page)
                assert "OMNI_API_KEY=" in script, page
    assert {"docs/guides/serve.md", "docs/guides/scale-out.md"} <= set(public)
