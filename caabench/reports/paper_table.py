"""Compares runs in the layout of Table 1 of Hsiung et al. (2023)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from caabench.analysis.leaderboard_rows import build_leaderboard_rows
from caabench.analysis.report import Report
from caabench.errors import InputError
from caabench.registry.suites import GROUPS, SUITES
from caabench.reports.comparison import METRIC_NAMES, format_estimate, get_conditions, group_comparable_runs
from caabench.reports.filter_table import WORST_CASE
from caabench.reports.table import Table, escape_control_characters, escape_latex
from caabench.storage.leaderboard_row import AUTOATTACK, MASKED, NOT_STANDARD

_ORDER_HEADERS = {"random": "Rand.", "scheduled": "Sched."}
_CONDITION_TEMPLATES = {"images": "{} images", "epsilon": "epsilon {}", "seeds": "{} seeds"}
_CAVEAT_MARKS = {NOT_STANDARD: "§", MASKED: "¶"}
_FOOTNOTES = {
    "§": "§ Not standard AutoAttack.",
    "¶": "¶ The model masks its gradients, so this attack may overstate its robustness.",
}


@dataclass(frozen=True)
class _Column:
    group: str
    header: str
    suite: str = ""
    attack: str = ""


@dataclass
class PaperTable(Table):
    """A table whose LaTeX form has a two-row header, and keeps `notes` out of the caption."""

    columns: list[_Column] = field(default_factory=list)

    def to_latex(self) -> str:
        """Return a `table*` environment that is scaled down to the line width if it is wider."""
        group_cells, rules, index = [], [], 1
        for group, members in groupby(self.columns, lambda column: column.group):
            count = len(list(members))
            group_cells += [rf"\multicolumn{{{count}}}{{c}}{{{group}}}"] if group else [""] * count
            rules += [rf"\cmidrule(lr){{{index}-{index + count - 1}}}"] if group else []
            index += count
        header = [_format_latex_header(column.header) for column in self.columns]
        caption = " ".join(escape_latex(text).rstrip(".") + "." for text in self.title)
        lines = [
            r"% Requires \usepackage{booktabs,graphicx}",
            *(f"% {escape_control_characters(note)}" for note in self.notes),
            r"\begin{table*}",
            r"\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(self.columns) - 1)}}}",
            r"\toprule",
            *([" & ".join(group_cells) + r" \\", " ".join(rules)] if rules else []),
            " & ".join(header) + r" \\",
            r"\midrule",
            *(" & ".join(map(escape_latex, row)) + r" \\" for row in self.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\caption{{{caption}}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def _format_latex_header(header: str) -> str:
    suite, space, rest = header.partition(" ")
    return f"CAA$_{{{suite}}}${space}{rest}" if suite in GROUPS["three"] else escape_latex(header)


def build_paper_tables(reports: Sequence[Report], metric: str) -> list[Table]:
    """Return a table for each group of comparable runs. Columns that no run of the group has are omitted."""
    return [_build_table(group, metric) for group in group_comparable_runs(reports)]


def _build_table(reports: dict[str, Report], metric: str) -> PaperTable:
    result_columns = list(_select_columns(list(reports.values())))
    if not result_columns:
        raise InputError(
            f"--layout paper has no column for the results of {', '.join(reports)}. Evaluate with "
            "--suite three,semantic,full --attack random,scheduled,autoattack --repeats 3"
        )
    conditions = {name: _get_table_conditions(report) for name, report in reports.items()}
    first_conditions = next(iter(conditions.values()))
    varying = [key for key in first_conditions if len({values[key] for values in conditions.values()}) > 1]
    cells = {
        name: [_format_cell(report, column, metric) for column in result_columns]
        for name, report in reports.items()
    }
    rows = [
        [
            name,
            *(conditions[name][key] for key in varying),
            f"{100 * report.clean_accuracy:.1f}",
            *cells[name],
        ]
        for name, report in reports.items()
    ]
    columns = [_Column("", header) for header in ("Model", *map(str.capitalize, varying), "Clean")]
    columns += result_columns
    cell_text = "".join(cell for row in cells.values() for cell in row)
    title_suffix = " of the bare model" if any(report.manifest.filter for report in reports.values()) else ""
    common_conditions = [
        _CONDITION_TEMPLATES.get(key, "{}").format(value)
        for key, value in first_conditions.items()
        if value and key not in ("dataset", *varying) and (key, value) != ("seeds", "1")
    ]
    title = [
        f"{METRIC_NAMES[metric]} (%){title_suffix} on {first_conditions['dataset']}"
        + (f" ({', '.join(common_conditions)})" if common_conditions else ""),
        *["Mean ± standard deviation over seeds."] * ("±" in cell_text),
        *_describe_columns(result_columns, next(iter(reports.values()))),
        *(note for mark, note in _FOOTNOTES.items() if mark in cell_text),
    ]
    notes = [f"{name}: {note}" for name, report in reports.items() for note in report.notes]
    header = [f"{column.group.removesuffix(' attacks')} {column.header}".strip() for column in columns]
    return PaperTable(title, header, rows, notes, columns=columns)


def _select_columns(reports: list[Report]) -> Iterator[_Column]:
    """Yield the paper's columns that a run has, and the worst case where other attacks would be hidden."""
    keys = {spec.key for report in reports for spec in report.manifest.attack_specs}
    if ("linf", AUTOATTACK) in keys:
        yield _Column("", "AutoAttack", "linf", AUTOATTACK)
    for suite in GROUPS["three"]:
        if (suite, "scheduled") in keys:
            yield _Column("Three attacks", suite, suite, "scheduled")
        if any(suite in r.worst_case and not _has_result(r, suite, "scheduled") for r in reports):
            yield _Column("Three attacks", f"{suite} worst", suite, WORST_CASE)
    for suite in ("semantic", "full"):
        group = f"{suite.capitalize()} attacks"
        for attack, header in _ORDER_HEADERS.items():
            if (suite, attack) in keys:
                yield _Column(group, header, suite, attack)
        if any(key[0] == suite and key[1] not in _ORDER_HEADERS for key in keys):
            yield _Column(group, "Worst", suite, WORST_CASE)


def _has_result(report: Report, suite: str, attack: str) -> bool:
    return any(spec.key == (suite, attack) for spec in report.manifest.attack_specs)


def _get_table_conditions(report: Report) -> dict[str, str]:
    conditions = get_conditions(report)
    rows = build_leaderboard_rows(report)
    settings = dict.fromkeys(setting for row in rows for setting in row.variant.split())
    del conditions["attacks"]
    return conditions | {"seeds": str(len(report.manifest.seeds)), "settings": " ".join(settings)}


def _format_cell(report: Report, column: _Column, metric: str) -> str:
    results = {
        result.attack: (result, _CAVEAT_MARKS.get(row.caveat, ""))
        for result, row in zip(report.results, build_leaderboard_rows(report)[1:], strict=True)
        if result.suite == column.suite
    }
    if column.attack == WORST_CASE and results:
        is_masked = report.manifest.masks_gradients and "strong" not in results
        return format_estimate(report.worst_case[column.suite], metric) + _CAVEAT_MARKS[MASKED] * is_masked
    if column.attack not in results:
        return "–"
    result, mark = results[column.attack]
    return format_estimate(result, metric) + mark


def _describe_columns(columns: list[_Column], report: Report) -> Iterator[str]:
    if scheduled := [c.suite for c in columns if c.suite in GROUPS["three"] and c.attack == "scheduled"]:
        definitions = "; ".join(f"{suite}: {', '.join(SUITES[suite])}" for suite in scheduled)
        yield f"Three attacks are in scheduled order ({definitions})."
    if any(column.attack == WORST_CASE for column in columns):
        yield "Worst: an image is robust only if no attack or seed finds an adversarial example."
    if report.manifest.data.channel_count == 1:
        yield "The images have one channel, so hue and saturation are not applied."
