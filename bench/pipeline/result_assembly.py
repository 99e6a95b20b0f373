"""Composes the result of a finished experiment from its plan and its raw results."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..cache.fingerprint import get_library_version
from ..core import precision
from ..data.dataset_splits import SPLIT_NAMES
from ..results.estimates import COLUMNS, MetricTable
from ..results.raw_results import RawResults
from ..results.run_record import FORMAT_VERSION, ClassifierRecord, RunRecord
from ..results.run_result import RunResult
from ..results.table_io import CURVE_COLUMNS
from . import result_tables
from .execution_context import LIBRARIES
from .experiment import Experiment


def build_run_result(experiment: Experiment, grid_rows: Sequence[tuple[Any, ...]] = ()) -> RunResult:
    """Return the tables, record and plots of `experiment`. `grid_rows` extend the curves."""
    plan, suite, data = experiment.plan, experiment.plan.suite, experiment.data
    raw_results, failures = experiment.raw_results, experiment.failures
    metric_table = MetricTable(raw_results, suite.seed, suite.gate)
    control_labels = [label for label, attack in plan.attacks.items() if attack.control]
    result_tables.add_failure_rows(metric_table, failures, raw_results.attacks)
    result_tables.add_missing_aware_rows(
        metric_table, raw_results, plan.aware_attacks, plan.get_attacked_methods()
    )
    result_tables.clear_partial_worst_cases(
        metric_table, failures, plan.detectors, control_labels, plan.aware_attacks
    )
    fields = {
        "format": FORMAT_VERSION,
        "suite": plan.dump_resolved_suite(),
        "seeds": {"run": suite.seed}
        | {f"{kind}.{label}": fitted.seed for (kind, label), fitted in experiment.fitted_plugins.items()},
        "digests": {"data": data.digest, "weights": experiment.target_model.digest},
        "classifier": experiment.target_model.model_info.model_dump(
            mode="json", include=set(ClassifierRecord.model_fields)
        ),
        "data": {
            "shape": data.task.shape,
            "class_names": data.class_names,
            "images": {name: len(getattr(data, name)) for name in SPLIT_NAMES}
            | {"clean": len(raw_results.ids), "sources": len(raw_results.source_indices)},
        },
        "versions": {"python": platform.python_version()}
        | {name: get_library_version(name) for name in ("evasion-bench", *LIBRARIES)},
        "hardware": _get_hardware_info(experiment.execution_context.device),
        "methods": [
            {
                "kind": plugin.kind,
                "method": label,
                "summary": plugin.get_summary(),
                "paper": plugin.paper,
                "control": plugin.control,
            }
            for label, plugin in plan.list_plugins()
        ],
        "supervised": raw_results.supervised,
        "ranking": metric_table.compute_ranking(),
        "aware": list(plan.aware_attacks),
        "soundness": metric_table.sanity_check_results,
        "guards": metric_table.paired_detectors,
        "seconds": experiment.costs,
        "published": plan.reference_results,
        "gate": metric_table.gate,
        "thresholds": metric_table.thresholds,
        "failures": [asdict(failure) for failure in failures if failure.status == "failed"],
        "skips": [asdict(failure) for failure in failures if failure.status == "skipped"],
        "gaps": [
            dict(zip(COLUMNS, key, strict=False), reason=reason)
            for key, reason in metric_table.empty_row_reasons.items()
        ],
        "notes": experiment.notes + _list_caveats(experiment, raw_results),
    }
    rows = [(*key, *values) for key, values in metric_table.rows.items()]
    curves = pd.DataFrame(
        [
            *result_tables.iter_curve_rows(suite.curves, metric_table, raw_results, suite.seed, suite.gate),
            *grid_rows,
        ],
        columns=CURVE_COLUMNS,
    )
    return RunResult(
        pd.DataFrame(rows, columns=COLUMNS),
        curves,
        result_tables.build_score_table(raw_results),
        RunRecord.model_validate(fields),
        experiment.plots,
    ).redact_paths()


def _list_caveats(experiment: Experiment, raw_results: RawResults) -> list[str]:
    suite, data, notes = experiment.plan.suite, experiment.data, []
    if experiment.plan.model is None:
        evaluation_data = "these test images" if data.has_test else "this data, which has no test split"
        notes.append(
            f"The classifier was supplied. If it was trained on {evaluation_data}, the figures are too good."
        )
    notes += [
        caveat
        for model in (experiment.plan.model, *experiment.plan.defended.values())
        if model and (caveat := model.caveat())
    ]
    if data.duplicate_count:
        notes.append(
            f"{data.duplicate_count} held-out images repeat a training image or each other, and were dropped."
        )
    if len(raw_results.source_indices) < suite.images:
        notes.append(
            f"{suite.images} sources were asked for, but only {len(raw_results.source_indices)} exist."
        )
    if suite.tune:
        notes.append("These figures are on tuning images. They serve to choose options, and are not results.")
    if not suite.rounded:
        notes.append("Float mode: attacked images were not rounded to 8 bits.")
    return notes


def _get_hardware_info(device: torch.device) -> dict[str, Any]:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": precision.get_precision_name(device),
    }
