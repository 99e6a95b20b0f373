"""Reading and writing of `results.csv` and `curves.csv`, which users may save again with other programs."""

import csv
from pathlib import Path

import pandas as pd

from ..core import storage
from ..core.csv_escaping import escape_cell, unescape_cell
from ..core.errors import InputError
from .estimates import COLUMNS

KEY_COLUMNS, ESTIMATE_COLUMNS = COLUMNS[:4], COLUMNS[4:7]
CURVE_COLUMNS = ["curve", *KEY_COLUMNS, "x", *COLUMNS[4:]]
_MISSING_VALUE_PATTERN = r"(?i)|na|nan|#?n/a|null"


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to the CSV file `path`, with text escaped for spreadsheets."""
    storage.write_file(path, table.map(escape_cell).to_csv(index=False).encode())


def read_table(path: Path, columns: list[str]) -> pd.DataFrame:
    """Return the `columns` of the CSV file `path`, which are found by name. Other columns are ignored.

    Raise `InputError` if a column is missing, or if a cell is invalid or ambiguous.
    """
    try:
        cells = pd.read_csv(
            path,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        ).fillna("")
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 CSV file with its header in line 1: {error}") from None
    header = [name.strip().lower() for name in cells.iloc[0]]
    if invalid_names := [name for name in columns if header.count(name) != 1]:
        raise InputError(
            f"{path}: the header in line 1 must have one column each for {', '.join(invalid_names)}"
        )
    table = cells.iloc[1:].set_axis(header, axis=1)[columns]
    table = table.assign(**{name: table[name].str.strip() for name in COLUMNS})
    table = table[(table != "").any(axis=1)]

    def validate_cells(name: str, is_valid: pd.Series[bool], expected: str) -> None:
        for index, text in zip(table.index[~is_valid], table[name][~is_valid], strict=True):
            raise InputError(f"{path}, line {index + 1}: column {name} has {text!r}; expected {expected}")

    for name in KEY_COLUMNS:
        validate_cells(name, table[name] != "", "a name")
    if columns == COLUMNS:
        validate_cells("metric", ~table.duplicated(KEY_COLUMNS), "one row per kind, method, attack and metric")
    validate_cells(
        "n", table.n.str.fullmatch(r"\d{1,18}([.,]00?)?"), "an integer without a thousands separator"
    )
    table["n"] = table.n.str.replace(r"[.,].*", "", regex=True).astype(int)
    # A comma is a decimal separator only if no number has a point; otherwise it may separate thousands.
    decimal = "." if any(table[name].str.contains(".", regex=False).any() for name in ESTIMATE_COLUMNS) else ","
    for name in ESTIMATE_COLUMNS:
        is_missing = table[name].str.fullmatch(_MISSING_VALUE_PATTERN)
        is_number = table[name].str.fullmatch(rf"[+-]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][+-]?\d+)?|-?inf")
        validate_cells(name, is_missing | is_number, f"a plain number with the decimal separator '{decimal}'")
        table[name] = table[name].str.replace(",", ".").mask(is_missing).astype(float)
    for name in (name for name in columns if name not in COLUMNS[4:]):
        table[name] = table[name].map(unescape_cell).astype(str)
    return table.reset_index(drop=True)
