"""Merging of runs that have the same protocol into one `RunResult`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import PurePath
from typing import Any

import pandas as pd

from ..core.errors import InputError
from ..core.mappings import merge_mappings
from .metrics import PAUC_MAX_FPR, Array, Bootstrap
from .ranking import rank_detectors
from .raw_results import CLEAN, WORST_CASE
from .run_record import Gap, RankingRow, RunRecord
from .run_result import RunResult
from .table_io import ESTIMATE_COLUMNS, KEY_COLUMNS


def _get_protocol_settings(run: RunResult) -> dict[str, Any]:
    record, suite = run.metadata, run.metadata.suite
    attacks = suite.set.get("attack", {})
    return {
        "data": record.digests.data,
        "classifier": record.digests.weights,
        "number of sources": record.data.images.sources,
        "seed": suite.seed,
        "--tune": suite.tune,
        "--float": suite.rounded,
        "attacks": sorted(attacks.keys() - set(record.aware)),
        **({"gate of the correctors": record.gate} if "corrector" in suite.set else {}),
        **{
            f"options of {kind} {label}": options
            for kind, options_by_label in suite.set.items()
            for label, options in options_by_label.items()
        },
    }


def _validate_compatibility(runs: Mapping[str, RunResult]) -> None:
    """Raise `InputError` if `runs` differ in a protocol setting or in the value of a common row."""
    first_values: dict[str, tuple[str, Any]] = {}
    for name, run in runs.items():
        for setting, value in _get_protocol_settings(run).items():
            first_name, first_value = first_values.setdefault(setting, (name, value))
            if first_value != value:
                raise InputError(
                    f"runs {first_name} and {name} cannot be merged: they differ in the {setting} "
                    f"({first_value!r} and {value!r})"
                )
    results = pd.concat({name: run.results for name, run in runs.items()}, names=["run"]).reset_index()
    aware_attacks = [label for run in runs.values() for label in run.metadata.aware]
    # These rows depend on wall-clock time, or on the other methods and attacks in the run.
    is_run_dependent = (
        (results.metric == "seconds")
        | ((results.kind == "attack") & results.method.isin(aware_attacks))
        | (results.attack == WORST_CASE)
    )
    results = results[~is_run_dependent].dropna(subset="value")
    for (kind, method, *_), rows in results[results.duplicated(KEY_COLUMNS, keep=False)].groupby(KEY_COLUMNS):
        if rows.value.max() - rows.value.min() > 1e-6:
            raise InputError(
                f"runs {' and '.join(rows.run)} have different results for {kind} {method} "
                f"(from {rows.value.min():g} to {rows.value.max():g}). Run them with the same --cache, "
                f"or give one a variant name, such as {method}@new"
            )


def _merge_rows(tables: Iterable[pd.DataFrame], key_columns: list[str]) -> pd.DataFrame:
    """Return the row of `tables` with the highest value for each key, in the order of first occurrence."""
    rows = pd.concat(tables, ignore_index=True)
    rows.index = pd.Index(rows.groupby(key_columns, sort=False, dropna=False).ngroup())
    rows = rows.sort_values("value", ascending=False, kind="stable").drop_duplicates(key_columns)
    return rows.sort_index().reset_index(drop=True)


def _clear_partial_worst_cases(runs: Sequence[RunResult]) -> tuple[list[pd.DataFrame], list[Gap]]:
    """Return the results of `runs`, with each worst-case row emptied if another run adds an attack to it.

    A run does not store which source images were defeated, so the row cannot be recomputed.
    """

    def list_attacks(run: RunResult, detector: str) -> set[str]:
        rows = run.results.dropna(subset="value").query("kind == 'detector' and metric == 'defeat'")
        return set(rows.attack[rows.method == detector]) - {WORST_CASE, *run.metadata.list_controls("attack")}

    tables, gaps = [run.results.copy() for run in runs], []
    for run, table in zip(runs, tables, strict=True):
        for index, row in table[table.attack == WORST_CASE].iterrows():
            if any(list_attacks(other, row.method) - list_attacks(run, row.method) for other in runs):
                table.loc[table.index == index, ESTIMATE_COLUMNS] = float("nan")
                gaps.append(Gap(**row[KEY_COLUMNS], reason="no merged run has all attacks on the detector"))
    return tables, gaps


def _merge_scores(runs: Sequence[RunResult]) -> pd.DataFrame:
    """Return the scores of each method on each attack, from the first of `runs` that has them."""
    scores = pd.concat([run.scores.assign(run=index) for index, run in enumerate(runs)], ignore_index=True)
    return scores[scores.run == scores.groupby(["method", "attack"]).run.transform("min")].drop(columns="run")


def _compute_ranking(results: pd.DataFrame, scores: pd.DataFrame, record: RunRecord) -> list[RankingRow]:
    """Return the ranking by the non-empty pAUC rows of `results`, with resamples recomputed from `scores`."""
    bootstrap = Bootstrap(record.data.images.sources, record.suite.seed)
    pauc_rows = results[results.metric == "pauc"].dropna(subset="value")
    pauc_samples: dict[str, dict[str, Array]] = {}
    for method, rows in scores.groupby("method"):
        clean_rows, attacks = rows[rows.attack == CLEAN], pauc_rows.attack[pauc_rows.method == method]
        pauc_samples[str(method)] = {
            str(attack): bootstrap.compute_partial_auc(
                clean_rows.score.to_numpy(),
                attack_rows.score.to_numpy(),
                pd.Index(clean_rows.image).get_indexer(attack_rows.image),
                [PAUC_MAX_FPR],
            )[0]
            for attack, attack_rows in rows[rows.attack.isin(attacks)].groupby("attack")
        }
    return [
        RankingRow(**row)
        for row in rank_detectors(pauc_samples, record.supervised, record.list_controls("attack"))
    ]


def _merge_records(records: Mapping[str, RunRecord]) -> RunRecord:
    """Return the union of `records`, including every failure and skip. The first record wins a conflict."""
    first_record, *_ = record_list = list(records.values())
    record = RunRecord.model_validate(
        reduce(merge_mappings, [record.model_dump() for record in reversed(record_list)])
    )
    notes = _concatenate_unique(record.notes for record in record_list)
    if any(record.hardware != first_record.hardware for record in record_list):
        notes.append("These runs were made on different hardware, so their times do not compare.")
    notes += [
        f"In merged run {number} ({PurePath(name).name}), "
        + ", ".join(f"{failure.kind} {failure.method} {failure.status}" for failure in failures)
        + "."
        for number, (name, input_record) in enumerate(records.items(), 1)
        if (failures := input_record.failures + input_record.skips)
    ]
    lists = {
        key: _concatenate_unique(getattr(record, key) for record in record_list)
        for key in ("methods", "failures", "skips", "gaps", "soundness", "aware")
    }
    gate = next((record.gate for record in record_list if "corrector" in record.suite.set), None)
    return record.model_copy(update=lists | {"notes": notes, "gate": gate})


def merge_runs(runs: Mapping[str, RunResult]) -> RunResult:
    """Return one `RunResult` with the rows of all `runs`, whose keys name them in messages.

    Raise `InputError` if their results are not comparable.
    """
    first_run, *_ = run_list = list(runs.values())
    if len(run_list) == 1:
        return first_run
    _validate_compatibility(runs)
    tables, worst_case_gaps = _clear_partial_worst_cases(run_list)
    results, scores = _merge_rows(tables, KEY_COLUMNS), _merge_scores(run_list)
    curves = _merge_rows((run.curves for run in run_list), ["curve", *KEY_COLUMNS, "x"])
    record = _merge_records({name: run.metadata for name, run in runs.items()})
    empty_keys = set(results.loc[results.value.isna(), KEY_COLUMNS].itertuples(index=False))
    gaps = [
        gap
        for gap in _concatenate_unique([record.gaps, worst_case_gaps])
        if (gap.kind, gap.method, gap.attack, gap.metric) in empty_keys
    ]
    record = record.model_copy(update={"gaps": gaps, "ranking": _compute_ranking(results, scores, record)})
    return RunResult(results, curves, scores, record, _concatenate_unique(run.pictures for run in run_list))


def _concatenate_unique[T](lists: Iterable[list[T]]) -> list[T]:
    return list({repr(item): item for items in lists for item in items}.values())
