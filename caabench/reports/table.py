"""Text tables for the terminal, Markdown and LaTeX. Content is escaped, never interpreted as markup."""

import re
from dataclasses import dataclass, field

import rich.table
from rich import box
from rich.console import Group
from rich.text import Text

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ρ": r"$\rho$",
    "τ": r"$\tau$",
    "°": r"\textdegree{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
    "¶": r"\P{}",
    "–": "--",
}


@dataclass
class Table:
    title: list[str]
    header: list[str]
    rows: list[list[str]]
    """In a multiline cell, the first line is the value and the others are details."""
    notes: list[str] = field(default_factory=list)
    is_numeric: bool = True
    """Whether the columns after the first are right-aligned."""

    def to_terminal(self) -> Group:
        has_multiline_cells = any("\n" in cell for row in self.rows for cell in row)
        table = rich.table.Table(
            box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False, leading=int(has_multiline_cells)
        )
        for index, name in enumerate(self.header):
            table.add_column(
                Text(escape_control_characters(name)),
                justify="right" if index and self.is_numeric else "left",
                overflow="fold",
            )
        for row in self.rows:
            cells = ([escape_control_characters(line) for line in cell.split("\n")] for cell in row)
            table.add_row(
                *(Text.assemble(top, *((f"\n{line}", "dim") for line in rest)) for top, *rest in cells)
            )
        title = [
            Text(escape_control_characters(line), "" if n else "bold") for n, line in enumerate(self.title)
        ]
        return Group(
            *title,
            Text(),
            table,
            *([Text()] if self.notes else []),
            *(Text(escape_control_characters(note)) for note in self.notes),
        )

    def to_markdown(self) -> str:
        def format_row(cells: list[str]) -> str:
            return "| " + " | ".join(escape_markdown(cell) for cell in cells) + " |"

        separator = "|:--" + ("|--:" if self.is_numeric else "|:--") * (len(self.header) - 1) + "|"
        table = "\n".join([format_row(self.header), separator, *map(format_row, self.rows)])
        return (
            "\n\n".join([*map(escape_markdown, self.title), table, *map(escape_markdown, self.notes)]) + "\n"
        )

    def to_latex(self) -> str:
        """Return a `table` environment, which requires the booktabs package."""

        def format_row(cells: list[str]) -> str:
            return " & ".join(_format_latex_cell(cell) for cell in cells) + r" \\"

        caption = " ".join(escape_latex(text).rstrip(".") + "." for text in (*self.title, *self.notes))
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{l{('r' if self.is_numeric else 'l') * (len(self.header) - 1)}}}",
            r"\toprule",
            format_row(self.header),
            r"\midrule",
            *map(format_row, self.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters, such as terminal escape codes, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    return "<br>".join(
        re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", escape_control_characters(line)) for line in text.split("\n")
    )


def escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(str.maketrans(_LATEX_ESCAPES))


def _format_latex_cell(text: str) -> str:
    lines = [escape_latex(line) for line in text.split("\n")]
    return (
        lines[0]
        if len(lines) == 1
        else r"\begin{tabular}[t]{@{}r@{}}" + r" \\ ".join(lines) + r"\end{tabular}"
    )
