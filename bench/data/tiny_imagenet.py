"""Reader for Tiny-ImageNet in its original directory layout. The labeled `val` images are the test split."""

from pathlib import Path

from ..core.errors import InputError
from .image_folder import ImageFiles, list_image_files

CLASS_INDEX_FILE = "wnids.txt"


def _read_tsv(path: Path) -> list[list[str]]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.strip().split("\t") for line in lines if line.strip()]


def read_tiny_imagenet(root: Path) -> ImageFiles:
    """Return the labeled image files under `root` for the classes that its `wnids.txt` lists."""
    class_ids = sorted(row[0] for row in _read_tsv(root / CLASS_INDEX_FILE))
    names_by_id = {row[0]: row[-1].partition(",")[0] for row in _read_tsv(root / "words.txt")}
    train: list[tuple[Path, int]] = []
    for label, class_id in enumerate(class_ids):
        directory = root / "train" / class_id
        if not directory.is_dir() or not (image_paths := list_image_files(directory)):
            raise InputError(
                f"{directory} contains no JPEG images, but {CLASS_INDEX_FILE} lists class {class_id}"
            )
        train += [(path, label) for path in image_paths]
    annotations_path = root / "val" / "val_annotations.txt"
    rows = sorted(_read_tsv(annotations_path))
    for row in (row for row in rows if len(row) < 2):
        raise InputError(
            f"{annotations_path}: each line must contain a file name, a tab and a class ID; got {row[0]!r}"
        )
    # Images of unlisted classes are excluded, so that a shorter wnids.txt selects a subset.
    class_indices = {class_id: label for label, class_id in enumerate(class_ids)}
    test = [
        (root / "val" / "images" / row[0], class_indices[row[1]]) for row in rows if row[1] in class_indices
    ]
    return ImageFiles(train, test, [names_by_id.get(class_id, class_id) for class_id in class_ids], class_ids)
