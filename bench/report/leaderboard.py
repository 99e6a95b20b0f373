"""The content of a leaderboard, independent of the output format."""

from dataclasses import dataclass, field
from pathlib import PurePath

from ..results.run_record import MethodRecord
from ..results.run_result import RunResult
from . import detail_tables, robustness_tables, tables
from .result_index import ResultIndex, Table


@dataclass
class Leaderboard:
    """The titles, tables, notes and method descriptions of a report."""

    title: str
    subtitle: str
    tables: list[Table]
    notes: list[str]
    methods: list[MethodRecord] = field(default_factory=list)


def _collect_notes(result_index: ResultIndex) -> list[str]:
    failures = result_index.record.failures + result_index.record.skips
    notes = [f"{failure.kind} {failure.method} {failure.status}: {failure.reason}" for failure in failures]
    gaps = [gap for gap in result_index.record.gaps if f"{gap.kind} {gap.method} {gap.reason}" not in notes]
    attacks_by_reason: dict[str, dict[str, None]] = {}
    for gap in gaps:
        attacks_by_reason.setdefault(gap.reason, {})[gap.attack] = None
    notes += [
        f"Empty cells for {', '.join(attacks)}: {reason}." for reason, attacks in attacks_by_reason.items()
    ]
    notes += result_index.record.notes
    if paper := result_index.record.published:
        notes.append(f"Published figures: {paper.source}. Our protocol differs: " + " ".join(paper.differences))
    return notes


def build_leaderboard(run: RunResult) -> Leaderboard:
    """Return the leaderboard of `run`, omitting tables that have no rows."""
    result_index, suite, image_counts = ResultIndex(run), run.metadata.suite, run.metadata.data.images
    all_tables = [
        tables.build_detector_table(result_index, supervised=False),
        tables.build_detector_table(result_index, supervised=True),
        robustness_tables.build_detector_table(result_index),
        robustness_tables.build_soundness_table(result_index),
        detail_tables.build_missed_attack_table(result_index),
        tables.build_corrector_table(result_index),
        robustness_tables.build_corrector_table(result_index),
        tables.build_attack_table(result_index),
        tables.build_model_table(result_index),
        detail_tables.build_cost_table(result_index),
        detail_tables.build_seed_table(result_index),
        detail_tables.build_grid_table(result_index),
        *tables.build_reference_tables(result_index),
    ]
    model, data = (PurePath(path).name for path in (suite.model, suite.data))
    subtitle = f"{model} on {data}, {image_counts.sources} source images, seed {suite.seed}"
    nonempty_tables = [table for table in all_tables if table.rows]
    return Leaderboard(
        f"evasion-bench: {suite.name}",
        subtitle,
        nonempty_tables,
        _collect_notes(result_index),
        run.metadata.methods,
    )
