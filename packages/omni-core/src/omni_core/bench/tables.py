"""Formats results as tables for the terminal."""

from collections.abc import Callable, Mapping, Sequence

from omni_core.bench.suite import Result

MIB = 2**20

Columns = Mapping[str, Callable[[Result], str]]
"""By heading, the function that formats a row's cell."""


def format_table(
    title: str, rows: Mapping[str, Result], columns: Columns, notes: Sequence[str] = ()
) -> str:
    """Returns a title, a line for each row, and then the notes. A skipped row gives its reason."""
    cells = {"": list(columns)}
    for name, row in rows.items():
        if "skipped" not in row:
            cells[name] = [format_cell(row) for format_cell in columns.values()]
    widths = [max(map(len, column)) for column in zip(*cells.values(), strict=True)]
    name_width = max(map(len, rows))
    lines = []
    for name in ("", *rows):
        if name in cells:
            text = "  ".join(map(str.rjust, cells[name], widths))
        else:
            text = f"skipped: {rows[name]['skipped']}"
        lines.append(f"{name:{name_width}}  {text}".rstrip())
    return format_lines(title, [*lines, *notes])


def format_lines(title: str, lines: Sequence[str]) -> str:
    """Returns a blank line, a title, and these lines indented below it."""
    return "\n  ".join([f"\n{title}", *lines])


def speed_column(result: Result) -> Columns:
    """Returns the column that says how many times as fast as each contender omni is."""
    omni_seconds = result["contenders"]["omni"]["median_s"]
    return {"omni is": lambda row: f"{row['median_s'] / omni_seconds:.2f}x"}


def mebibytes(count: int) -> str:
    """Formats a number of bytes in whole MiB."""
    return f"{count / MIB:.0f} MiB"
