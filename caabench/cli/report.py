"""The `caabench report` command."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from caabench.cli import parameters as shared
from caabench.cli.console import print_message, print_results, show_progress
from caabench.errors import InputError

if TYPE_CHECKING:
    from caabench.analysis.report import Report
    from caabench.reports.illustrations import Illustrations

_GALLERY_SIZE = 9


class Metric(StrEnum):
    ra = "ra"
    asr = "asr"


class Layout(StrEnum):
    attacks = "attacks"
    paper = "paper"


class PlotFormat(StrEnum):
    pdf = "pdf"
    png = "png"


def report(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run directories that `evaluate` or `curve` wrote.")
    ],
    metric: Annotated[
        Metric, Option(case_sensitive=False, help="ra: robust accuracy; asr: attack success rate.")
    ] = Metric.ra,
    layout: Annotated[
        Layout,
        Option(
            case_sensitive=False,
            help="attacks: a table per attack; paper: one table, as Table 1 of Hsiung et al. (2023).",
        ),
    ] = Layout.attacks,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report with plots and examples.")
    ] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Save the report's plots.")] = None,
    plot_format: Annotated[
        PlotFormat, Option(case_sensitive=False, help="File format of --plots.")
    ] = PlotFormat.pdf,
    export: Annotated[Path | None, Option(metavar="DIR", help="Save the adversarial images as PNG.")] = None,
    model: shared.MovedModel = None,
    weights: shared.Weights = None,
    data: shared.MovedData = None,
    filter: shared.MovedFilter = None,
    plugin: shared.Plugins = None,
    device: shared.Device = None,
    output: shared.OutputFormat = shared.Format.table,
) -> None:
    """Print the tables of finished runs, and optionally write an HTML report."""
    from caabench.analysis.curves import is_curve_report
    from caabench.analysis.run_reports import read_reports
    from caabench.registry.plugins import load_plugins
    from caabench.reports.comparison import build_comparison_tables, format_comparison_csv
    from caabench.reports.paper_table import build_paper_tables
    from caabench.reports.run_table import runs_to_dict
    from caabench.storage.run_directory import RunDirectory

    if layout == Layout.paper and output in (shared.Format.json, shared.Format.csv):
        raise InputError(f"--layout paper applies to --format table, markdown and latex, not to {output}")
    load_plugins(plugin)
    reports = [report for run in dict.fromkeys(runs) for report in read_reports(RunDirectory(run))]
    if len(set(runs)) > 1 and (model or weights or filter):
        raise InputError("--model, --weights and --filter require exactly one run")
    # The paper's layout has no column for a curve.
    paper_reports = [r for r in reports if layout == Layout.paper and not is_curve_report(r)]
    other_reports = [r for r in reports if r not in paper_reports]
    tables = [
        *(build_paper_tables(paper_reports, metric) if paper_reports else ()),
        *(build_comparison_tables(other_reports, metric) if other_reports else ()),
    ]
    overrides = {
        "model": model,
        "data": data,
        "options": {"weights": weights, "device": device, "filter": filter},
    }
    if export is not None:
        _export_examples(reports, export, overrides)
    if html or plots:
        _write_page_and_plots(
            reports, [_build_illustrations(r, overrides) for r in reports], metric, html, plots, plot_format
        )
    print_results(
        output,
        tables,
        lambda: runs_to_dict(reports, len(runs) > 1),
        lambda: format_comparison_csv(reports, metric),
    )


def _export_examples(reports: list["Report"], directory: Path, overrides: dict[str, Any]) -> None:
    """Save the adversarial images as PNG files, in one subdirectory per report if there are several."""
    from caabench.evaluation.examples import export
    from caabench.evaluation.reloading import reload_inputs

    if directory.is_file() or any(directory.glob("[!.]*")):
        raise InputError(f"{directory} is not an empty directory. Choose another --export")
    for number, run in enumerate(reports, 1):
        export_directory = (
            directory if len(reports) == 1 else directory / f"{number}-{_slugify(run.manifest.model.name)}"
        )
        with show_progress(), reload_inputs(run.manifest, **overrides) as inputs:
            saved_count, adversarial_count = export(run, inputs, export_directory)
        print_message(
            f"{adversarial_count:,} of the {saved_count:,} images in {export_directory} still fool the model "
            "after conversion to PNG; index.csv lists them."
        )


def _build_illustrations(run: "Report", overrides: dict[str, Any]) -> "Illustrations":
    """Reload the model and data of `run` to build its illustrations.

    A load failure is only a warning, unless the user passed --model, --data or --filter.
    """
    from caabench.analysis.curves import is_curve_report
    from caabench.evaluation.examples import build_gallery, compute_loss_curves, find_most_unnatural
    from caabench.evaluation.reloading import reload_inputs
    from caabench.reports.illustrations import Illustrations

    try:
        with show_progress(), reload_inputs(run.manifest, **overrides) as inputs:
            gallery = build_gallery(run, inputs, _GALLERY_SIZE)
            if is_curve_report(run):
                return Illustrations(gallery)
            return Illustrations(gallery, compute_loss_curves(run, inputs), find_most_unnatural(run, inputs))
    except InputError as error:
        if overrides["model"] or overrides["data"] or overrides["options"]["filter"]:
            raise
        print_message(f"{run.directory} gets no gallery or loss curves: {error}")
        return Illustrations(load_error="the run's model or data could not be loaded.")


def _write_page_and_plots(
    reports: list["Report"],
    illustrations: list["Illustrations"],
    metric: str,
    html: Path | None,
    plot_directory: Path | None,
    plot_format: str,
) -> None:
    from caabench.reports import page, plots
    from caabench.runtime.files import write_bytes, write_text

    with plots.use_style():
        sections = page.build_sections(reports, illustrations, metric)
        if html is not None:
            write_text(html, page.render_html(sections))
            print_message(f"The page is {html}")
        if plot_directory is not None:
            for number, section in enumerate(sections):
                for caption, figure in section.figures.items():
                    file_name = f"{number}-{_slugify(section.title)}-{_slugify(caption)}.{plot_format}"
                    write_bytes(plot_directory / file_name, plots.render_figure(figure, plot_format))
            print_message(f"The plots are in {plot_directory}")


def _slugify(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")[:60]
