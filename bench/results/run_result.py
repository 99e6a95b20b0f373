"""The tables and metadata of a run, and their files."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from ..core import storage
from ..core.errors import InputError, format_validation_error
from ..core.file_io import read_json, write_json
from .estimates import COLUMNS
from .path_redaction import PathRedactor
from .run_record import RunRecord, upgrade_record
from .table_io import CURVE_COLUMNS, read_table, write_table

RECORD_FILE, RESULTS_FILE, CURVES_FILE, SCORES_FILE = "run.json", "results.csv", "curves.csv", "scores.parquet"
PLOTS_FILE, REPORT_FILE, FITTED_DIRECTORY = "pictures.json", "report.html", "fitted"
SEED_CURVE, BUDGET_CURVE, GRID_CURVE = "seed", "budget", "grid"
"""The `curve` values of the rows per training seed, per aware-attack budget and per grid point."""
RUN_FILES = (RECORD_FILE, RESULTS_FILE, CURVES_FILE, SCORES_FILE, PLOTS_FILE, REPORT_FILE)


@dataclass(frozen=True, repr=False)
class RunResult:
    """The tables and metadata of a finished run."""

    results: pd.DataFrame
    """The rows of `results.csv`."""
    curves: pd.DataFrame
    """The rows of `curves.csv`."""
    scores: pd.DataFrame
    """The rows of `scores.parquet`."""
    metadata: RunRecord
    """The content of `run.json` as a typed model."""
    pictures: list[dict[str, Any]]
    """The content of `pictures.json`."""

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of `run.json` as a plain dictionary."""
        return self.metadata.model_dump(mode="json")

    def __repr__(self) -> str:
        metadata = self.metadata
        return (
            f"<RunResult of suite {metadata.suite.name!r}: {len(metadata.methods)} methods, "
            f"{metadata.data.images.sources} source images, {len(self.results)} result rows, "
            f"{len(metadata.failures)} failed, {len(metadata.skips)} skipped>"
        )

    @classmethod
    def load(cls, directory: Path) -> RunResult:
        """Read the run in `directory`. Raise `InputError` if it is incomplete or has a newer format."""
        storage.recover_directory(directory)
        try:
            metadata = upgrade_record(read_json(directory / RECORD_FILE))
            run = cls(
                read_table(directory / RESULTS_FILE, COLUMNS),
                read_table(directory / CURVES_FILE, CURVE_COLUMNS),
                pd.read_parquet(directory / SCORES_FILE),
                metadata,
                read_json(directory / PLOTS_FILE) if (directory / PLOTS_FILE).exists() else [],
            )
        except ValidationError as error:
            raise InputError(
                f"{directory / RECORD_FILE} is invalid: {format_validation_error(error)}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{directory} is not a complete run directory: {error}") from None
        listed_methods = set(zip(run.results.kind, run.results.method, strict=True))
        listed_methods |= {(failure.kind, failure.method) for failure in metadata.failures + metadata.skips}
        for method in metadata.methods:
            if (method.kind, method.method) not in listed_methods:
                raise InputError(
                    f"{directory / RESULTS_FILE} has no rows for {method.kind} {method.method}, "
                    f"which {RECORD_FILE} lists"
                )
        return run.redact_paths()

    def redact_paths(self) -> RunResult:
        """Return a copy in which the absolute paths of inputs, options and messages are file names."""
        redactor = PathRedactor(
            value
            for options_by_label in self.metadata.suite.grid.values()
            for options in options_by_label.values()
            for values in options.values()
            if isinstance(values, list)
            for value in values
        )
        fields = self.metadata.model_dump(mode="json")
        fields["suite"] = redactor.redact_value(fields["suite"])
        fields["notes"] = [redactor.redact_text(note) for note in fields["notes"]]
        for entry in (entry for key in ("methods", "failures", "skips", "gaps") for entry in fields[key]):
            entry["method"] = redactor.redact_value(entry["method"])
            entry |= {key: redactor.redact_text(text) for key, text in entry.items() if isinstance(text, str)}
        curves = self.curves.assign(x=self.curves.x.map(redactor.redact_value).astype(str))
        return replace(self, curves=curves, metadata=RunRecord.model_validate(fields))

    def write(self, directory: Path) -> None:
        """Write the tables, `pictures` and `record` into the existing `directory`."""
        write_table(directory / RESULTS_FILE, self.results)
        write_table(directory / CURVES_FILE, self.curves)
        write_json(directory / PLOTS_FILE, self.pictures)
        storage.write_file(directory / SCORES_FILE, self.scores.to_parquet(index=False, compression="zstd"))
        write_json(directory / RECORD_FILE, self.record)
