"""Terminal output of leaderboards and tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from .leaderboard import Leaderboard
from .result_index import Cell, Table


def create_console() -> Console:
    """Return a console that prints text literally, without markup, highlighting or emoji codes."""
    return Console(markup=False, highlight=False, emoji=False)


def print_table(console: Console, table: Table) -> None:
    """Print `table` with its title and caption to `console`."""
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column_index, name in enumerate(table.header):
        rich_table.add_column(Text(name), justify="left" if column_index < table.text_column_count else "right")
    for row in table.rows:
        rich_table.add_row(*(Text(cell.text) for cell in row))
    console.print(f"\n{table.title}", style="bold")
    # Use the table's natural width, because a narrow terminal would otherwise truncate digits.
    rich_table.width = console.measure(rich_table, options=console.options.update_width(10_000)).maximum
    console.print(rich_table, crop=False)
    if table.caption:
        console.print(table.caption, style="dim")


def print_leaderboard(leaderboard: Leaderboard) -> None:
    """Print the titles and notes of `leaderboard`, and its tables that have `show_in_terminal` set."""
    console = create_console()
    console.print(leaderboard.title, style="bold")
    console.print(leaderboard.subtitle, soft_wrap=True)
    for table in leaderboard.tables:
        if table.show_in_terminal:
            print_table(console, table)
    for note in leaderboard.notes:
        console.print(f"\n{note}", soft_wrap=True)


def print_rows(title: str, header: list[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` as a left-aligned table with `title` and `header`."""
    print_table(
        create_console(),
        Table(title, header, [[Cell(text) for text in row] for row in rows], text_column_count=len(header)),
    )
