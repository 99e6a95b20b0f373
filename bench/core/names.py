"""Plugin names and labels. A label is a name, or `NAME@VARIANT`."""

import re

NAME_PATTERN = re.compile(r"\w[\w+-]*")
GENERAL_CHECK_NAMES = GRADIENTS_CHECK, BUDGET_CHECK, UNBOUNDED_CHECK = "gradients", "budget", "unbounded"
"""The names of the soundness checks that every checked attack has. The others are named after its families."""


def base_name(label: str) -> str:
    """Return the plugin name in `label`, without the variant suffix.

    For example, `kd@layer3` is a variant of `kd`: the same plugin with separate options.
    """
    return label.partition("@")[0]
