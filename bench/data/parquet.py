"""Reader for Parquet files in the Hugging Face layout: a column of encoded images and a column of labels."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import InputError
from .arrays import parse_class_indices
from .decoding import Decoder, find_most_common_size
from .raw_dataset import RawDataset, Stream

_LABEL_COLUMN_NAMES = ("label", "labels", "fine_label")


def read_parquet(files: dict[str, Path]) -> RawDataset:
    """Return the dataset in `files`, whose keys are dataset-relative paths that identify each file's split."""

    def select_files(*split_names: str) -> list[Path]:
        return [
            path for name, path in files.items() if set(split_names) & set(re.split(r"[\W_]", name.lower()))
        ]

    train_paths = select_files("train")
    test_paths = select_files("test") or select_files("validation", "val", "valid")
    if not train_paths:
        train_paths, test_paths = list(files.values()), []

    def iter_encoded_images() -> Iterator[tuple[io.BytesIO, str]]:
        return ((image, source_name) for image, _, source_name in _iter_rows(train_paths + test_paths))

    decoder = Decoder.infer_color_mode(iter_encoded_images())

    def stream_images(paths: list[Path]) -> Stream:
        for image, label, source_name in _iter_rows(paths):
            yield decoder.decode(image, source_name)[None], parse_class_indices(np.array([label]), source_name)

    return RawDataset(
        stream_images(train_paths),
        stream_images(test_paths) if test_paths else None,
        _read_class_names(train_paths[0]),
        infer_size=lambda: find_most_common_size(iter_encoded_images()),
    )


def _find_columns(schema: pa.Schema, path: Path) -> tuple[str, str]:
    """Return the names of the image column and the label column in `schema`, the schema of the file `path`."""

    def is_image_type(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type):
            return bool(data_type.get_field_index("bytes") >= 0)
        return "binary" in str(data_type)

    image_columns = [column.name for column in schema if is_image_type(column.type)]
    label_columns = [name for name in _LABEL_COLUMN_NAMES if name in schema.names]
    if len(image_columns) != 1 or not label_columns:
        raise InputError(
            f"{path} has the columns {', '.join(schema.names)}; "
            "expected one column of encoded images and one named 'label'"
        )
    return image_columns[0], label_columns[0]


def _iter_rows(paths: list[Path]) -> Iterator[tuple[io.BytesIO, object, str]]:
    """Yield the encoded image, the label and a source name for error messages for each row in `paths`."""
    for path in paths:
        try:
            with pq.ParquetFile(path) as file:
                image_column, label_column = _find_columns(file.schema_arrow, path)
                batches = file.iter_batches(256, columns=[image_column, label_column])
                for row_index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    image = row[image_column]
                    image_bytes = image["bytes"] if isinstance(image, dict) else image
                    yield io.BytesIO(image_bytes or b""), row[label_column], f"{path}, row {row_index}"
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _read_class_names(path: Path) -> list[str] | None:
    """Return the class names in the Hugging Face metadata of the file `path`, or None if it has none."""
    schema = pq.read_schema(path)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names: list[str] | None = features.get(_find_columns(schema, path)[1], {}).get("names")
    return class_names
