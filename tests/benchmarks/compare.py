"""Benchmarks commit BASE and the working tree in one job: `tox -e compare -- BASE [pytest arguments]`.

The exit status is 1 if a median time exceeds the tolerance, or if a benchmark ran for only one of the two.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
MAX_SLOWDOWN_FACTOR, TOLERANCE_SECONDS = 1.3, 0.002
"""A median time may be at most `MAX_SLOWDOWN_FACTOR` times the base's, plus `TOLERANCE_SECONDS`."""


def find_regressions(base, head):
    """Return a message for each benchmark that regressed, or that is in only one of `base` and `head`.

    Both parameters map benchmark names to median seconds.
    """
    messages = [f"{name} ran on one side only" for name in sorted(base.keys() ^ head.keys())]
    regressed_names = (
        name
        for name in sorted(base.keys() & head.keys())
        if head[name] > MAX_SLOWDOWN_FACTOR * base[name] + TOLERANCE_SECONDS
    )
    messages += [f"{name} went from {base[name]:.4f} s to {head[name]:.4f} s" for name in regressed_names]
    return messages if base else ["nothing was compared"]


def measure_medians(source_directory, pytest_arguments, json_path):
    """Install `source_directory`, run the working tree's benchmarks, and return the median seconds by name."""
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--force-reinstall", source_directory],
        check=True,
    )
    command = [
        Path(sys.executable).with_name("pytest"),
        "tests/benchmarks",
        "-q",
        "-m",
        "not peers",
        *pytest_arguments,
    ]
    subprocess.run([*command, f"--benchmark-json={json_path}"], cwd=REPOSITORY_ROOT, check=True)
    return {row["fullname"]: row["stats"]["median"] for row in json.loads(json_path.read_text())["benchmarks"]}


def main(base_revision="HEAD", *pytest_arguments):
    """Compare the working tree with `base_revision`, and return whether the comparison failed."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        subprocess.run(
            ["git", "clone", "-q", REPOSITORY_ROOT, base_directory := Path(temporary_directory, "base")],
            check=True,
        )
        commit = subprocess.run(
            ["git", "rev-parse", base_revision], cwd=REPOSITORY_ROOT, check=True, capture_output=True, text=True
        )
        subprocess.run(["git", "checkout", "-q", commit.stdout.strip()], cwd=base_directory, check=True)
        messages = find_regressions(
            *(
                measure_medians(source_directory, pytest_arguments, Path(temporary_directory, "times.json"))
                for source_directory in (base_directory, REPOSITORY_ROOT)
            )
        )
    print("\n".join(messages) or "No benchmark is slower.")
    return bool(messages)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
