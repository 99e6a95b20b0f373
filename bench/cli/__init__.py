"""The `bench` command. The command modules use lazy imports, so that `--help` starts quickly."""

import typer

from . import guard_commands, info_commands, plugin_commands, run_commands

app = typer.Typer(
    help="Score adversarial-example detectors and correctors on the same attacks.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("run")(run_commands.run_suite)
app.command("report")(run_commands.print_report)
app.command("list")(info_commands.list_plugins)
app.command("layers")(info_commands.print_layers)
app.command("cache")(info_commands.manage_cache)
app.command("new")(plugin_commands.create_plugin)
app.command("check")(plugin_commands.check_plugins)
app.command("export")(guard_commands.export_guard)
app.command("scan")(guard_commands.scan_images)
app.command("recalibrate")(guard_commands.recalibrate_guard)
