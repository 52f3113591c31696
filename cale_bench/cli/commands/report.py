"""`cale-bench report`: prints the runs, tables and figures that are stored in the given directories."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from cale_bench.cli.arguments import Arguments
from cale_bench.config.cells import RootSettings, resolve_root_settings
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import create_composer
from cale_bench.config.grids import check_common_values
from cale_bench.report.comparison import compare_runs, get_cell_name
from cale_bench.report.formats.render import StoredFigure, render_report
from cale_bench.report.paper_table import PaperTable
from cale_bench.store.run import Run, find_runs, split_cell_name
from cale_bench.store.table_manifest import TableManifest, find_table_manifests
from cale_bench.utils.errors import BenchError, make_unknown_name_error

SINGLE_VALUE_KEYS = ("format", "against", "published", "data_dir", "device")  # they cannot be swept


@dataclass(frozen=True)
class ReportInputs:
    """The settings of a `report` or `score` command, and the stored results that it names."""

    composer: Composer
    settings: RootSettings
    table_names: set[str] | None  # None if table= is not set
    directories: list[Path]
    runs: list[Run]
    figure_paths: list[Path]  # empty unless format=html


def run_report_command(arguments: Arguments) -> None:
    print_report(load_report_inputs(arguments, extra_keys=["table", "published"]))


def load_report_inputs(arguments: Arguments, extra_keys: list[str]) -> ReportInputs:
    """Resolve the settings and read the stored runs. `extra_keys` are the command's extra settings."""
    command_name, *directory_names = arguments.positionals
    allowed_keys = ["format", "against", "out", "experiment", *extra_keys]
    if unknown_keys := arguments.overrides.keys() - allowed_keys:
        raise make_unknown_name_error(f"setting of {command_name}:", min(unknown_keys), allowed_keys)

    # table= names stored tables, whose YAML files may have been deleted, so it is not composed.
    overrides = {key: text for key, text in arguments.overrides.items() if key != "table"}
    composer = create_composer(overrides, arguments.search_path, command_name)
    swept_settings = resolve_root_settings(composer)
    swept_values = [vars(settings.run) | vars(settings.command) for settings in swept_settings]
    check_common_values({key: [values[key] for values in swept_values] for key in SINGLE_VALUE_KEYS})
    settings = swept_settings[0]
    split_cell_name(settings.run.against)  # validates the syntax

    if not directory_names:
        directory_names = list(dict.fromkeys(root_settings.run.out for root_settings in swept_settings))
    directories = [Path(name).expanduser() for name in directory_names]
    runs, figure_paths = _find_stored_results(directories, include_figures=settings.command.format == "html")
    if "against" in overrides:
        cell_names = set(map(get_cell_name, runs))
        if settings.run.against not in cell_names:
            raise make_unknown_name_error("stored cell", settings.run.against, cell_names)
    return ReportInputs(
        composer=composer,
        settings=settings,
        table_names=_parse_table_names(arguments.overrides.get("table")),
        directories=directories,
        runs=runs,
        figure_paths=figure_paths,
    )


def print_report(inputs: ReportInputs) -> None:
    """Print the tables that table= names, or else all comparisons. HTML adds all tables and figures."""
    output_format = inputs.settings.command.format
    tables = _load_tables(inputs)
    if inputs.table_names is not None:
        text = render_report(output_format, tables)
    else:
        figures = [StoredFigure.from_file(path, inputs.runs) for path in inputs.figure_paths]
        comparisons = compare_runs(inputs.runs, inputs.settings.run.against)
        text = render_report(output_format, tables, comparisons, figures)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))  # UTF-8 in every locale
    sys.stdout.flush()


def _parse_table_names(text: str | None) -> set[str] | None:
    """Return the names in a table= value. The path of a YAML file stands for its stem."""
    if text is None:
        return None
    return {re.sub(r"\.ya?ml$", "", Path(name.strip()).name) for name in text.split(",")}


def _find_stored_results(directories: list[Path], *, include_figures: bool) -> tuple[list[Run], list[Path]]:
    """Return the readable runs and the paths of the captioned figures. Raise BenchError if there are none."""
    runs: list[Run] = []
    figure_paths: list[Path] = []
    for directory in directories:
        directory_runs = find_runs(directory)
        image_paths = sorted(directory.glob("**/figures/*.png")) if include_figures else []
        captioned_paths = [path for path in image_paths if path.with_suffix(".txt").exists()]
        if not (directory_runs or captioned_paths or any(directory.rglob("run.json"))):
            raise BenchError(
                f"there are no stored runs in {directory}. Name the directory that out= was set to."
            )
        runs += directory_runs
        figure_paths += captioned_paths
    if not runs and not figure_paths:
        raise BenchError(f"no run.json in {', '.join(map(str, directories))} can be read.")
    return runs, figure_paths


def _load_tables(inputs: ReportInputs) -> list[PaperTable]:
    """Load the tables to show. Each keeps its stored baseline cell unless against= is set."""
    has_against = "against" in inputs.composer.overrides
    tables = []
    for manifest in _select_table_manifests(inputs):
        against = inputs.settings.run.against if has_against else manifest.against
        table = PaperTable(manifest, inputs.runs, against, inputs.settings.command.published)
        table.update_staleness_warnings(inputs.runs)
        tables.append(table)
    return tables


def _select_table_manifests(inputs: ReportInputs) -> list[TableManifest]:
    if inputs.table_names is None and inputs.settings.command.format != "html":
        return []
    manifests = [manifest for directory in inputs.directories for manifest in find_table_manifests(directory)]
    if inputs.table_names is None:
        return manifests
    if missing_names := inputs.table_names - {manifest.table for manifest in manifests}:
        name = min(missing_names)
        raise BenchError(
            f"no table {name} has been built in these directories. Run `cale-bench table={name}` first."
        )
    return [manifest for manifest in manifests if manifest.table in inputs.table_names]
