"""The manual's tables come from the declarations."""

import pytest

from omni_core.cli.tables import all_tables, main

PAGE = "Before.\n\n<!-- table: server -->\nstale\n<!-- end -->\n\nAfter.\n"


def test_every_kind_and_family_has_a_table_whose_rows_say_what_they_mean():
    tables = all_tables()
    assert {"options/text", "options/omnivoice/speech", "deploy/minimax-h3/diffusion"} <= {*tables}
    assert (
        "| a whole number from 1 to 10000 | the model's | within `--max-steps` |"
        in (tables["options/diffusion"])
    )
    assert "`references`" in tables["options/minimax-h3/diffusion"]
    assert "`scheduler`" not in tables["options/minimax-h3/diffusion"]
    for table in tables.values():
        for row in table.splitlines()[2:]:
            assert row.split(" | ")[1].strip(" |"), row


def test_a_marked_region_is_checked_and_rewritten(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    assert main(["--check", str(page)]) == 1
    assert "out of date" in capsys.readouterr().err
    assert page.read_text() == PAGE
    assert main([str(page)]) == 0
    assert page.read_text() == PAGE.replace("stale", all_tables()["server"])
    assert main(["--check", str(page)]) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PAGE.replace("server", "sever"), "Did you mean 'server'"),
        (PAGE.replace("<!-- end -->", "") + PAGE, "has no end"),
    ],
)
def test_a_bad_marker_changes_nothing(tmp_path, capsys, content, message):
    page = tmp_path / "page.md"
    page.write_text(content)
    assert main([str(page)]) == 2
    assert message in capsys.readouterr().err
    assert page.read_text() == content
