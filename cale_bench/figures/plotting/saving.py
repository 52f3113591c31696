"""Writes the images, CSV file, caption and manifest of a chart."""

from pathlib import Path

from cale_bench.figures.plotting.chart import Chart, CsvRecord
from cale_bench.report.formats.csv_format import render_csv
from cale_bench.report.staleness import FigureManifest
from cale_bench.utils.files import write_atomically

LEADING_COLUMNS = ("panel", "model", "series", "quantity", "n", "value")


def save_chart(
    chart: Chart, name: str, results_directory: Path, store_directory: Path, manifest: FigureManifest
) -> list[Path]:
    """Write the PNG, PDF and CSV files under `results_directory`, and return their paths.

    The caption, the PNG and `manifest` are written under `store_directory`, for the HTML report.
    """
    from cale_bench.figures.plotting.drawing import render_images  # imports matplotlib

    contents_by_suffix: dict[str, str | bytes] = {
        **render_images(chart),
        "csv": render_csv(_build_csv_records(chart), LEADING_COLUMNS),
    }
    paths = []
    for suffix, content in contents_by_suffix.items():
        path = results_directory / "figures" / f"{name}.{suffix}"
        write_atomically(path, content)
        paths.append(path)
    figures_directory = store_directory / "figures"
    write_atomically(figures_directory / f"{name}.txt", chart.caption + "\n")
    write_atomically(figures_directory / f"{name}.png", contents_by_suffix["png"])
    manifest.save_to_file(figures_directory / f"{name}.json")
    return paths


def _build_csv_records(chart: Chart) -> list[CsvRecord]:
    """Return one record per point. Empty values are dropped, so that the CSV omits empty columns."""
    return [
        {"panel": label} | {column: value for column, value in record.items() if value not in (None, "")}
        for label, panel in chart.get_labeled_panels()
        for record in panel.build_csv_records()
    ]
