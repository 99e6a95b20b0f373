"""Reports of a run as human-readable tables. A report depends only on the run directory."""

from .formats import render_report as render_report
