"""The `caabench list` command."""

from typing import Annotated

from typer import Argument

from caabench.cli import parameters as shared
from caabench.cli.console import print_results
from caabench.errors import resolve_name
from caabench.reports.table import Table


def list_names(
    kind: Annotated[str, Argument(metavar="models|datasets|suites|attacks|filters")],
    plugin: shared.Plugins = None,
    output: shared.OutputFormat = shared.Format.table,
) -> None:
    """List the names that the other commands take."""
    from caabench.registry.plugins import load_plugins
    from caabench.storage.csv_files import to_csv

    load_plugins(plugin)
    listings = {
        "models": _list_models,
        "datasets": _list_datasets,
        "suites": _list_suites,
        "attacks": _list_attacks,
        "filters": _list_filters,
    }
    kind = resolve_name(kind, listings, "list")
    table = listings[kind]()
    print_results(
        output,
        [table],
        lambda: {"schema": 1, kind: [dict(zip(table.header, row, strict=True)) for row in table.rows]},
        lambda: to_csv([table.header, *table.rows]),
    )


def _list_models() -> Table:
    from caabench.models.architectures import CIFAR_ARCHITECTURES
    from caabench.models.model_file import BUNDLED
    from caabench.models.zoo import list_entries

    rows = [[name, "", model.summary] for name, model in BUNDLED.items()]
    for entry in list_entries():
        published = f"clean accuracy {entry.clean_accuracy:.1%}, as published" if entry.clean_accuracy else ""
        remarks = filter(None, [published, "needs the robustbench extra" * entry.needs_extra])
        rows.append([str(entry), entry.paper_name or "", "; ".join(remarks)])
    rows += [[name, "", "an architecture, for --weights"] for name in CIFAR_ARCHITECTURES]
    note = (
        "Also timm:NAME, hf:ID, any torchvision or timm architecture, wrn-DEPTH-WIDTH, FILE.py:factory "
        "and FILE.pt2."
    )
    return Table(["Models"], ["name", "in the paper", "about"], rows, [note], is_numeric=False)


def _list_datasets() -> Table:
    from caabench.registry.benchmarks import BENCHMARKS

    rows = [[name, str(b.classes), str(b.image_size), b.epsilon, b.summary] for name, b in BENCHMARKS.items()]
    note = (
        "Also a directory of class directories, an .npz with `images` and `labels`, a CSV of path,label, "
        "parquet files, and FILE.py:factory for a torch or Hugging Face dataset."
    )
    return Table(
        ["Data sets"], ["name", "classes", "side", "epsilon", "about"], rows, [note], is_numeric=False
    )


def _list_suites() -> Table:
    from caabench.registry.components import COMPONENT_SPECS
    from caabench.registry.suites import GROUPS, SUITES

    rows = [[name, "suite", ", ".join(parts)] for name, parts in SUITES.items()]
    rows += [[name, "extra component", name] for name in COMPONENT_SPECS if name not in SUITES]
    rows += [[name, "group", ", ".join(parts)] for name, parts in GROUPS.items()]
    return Table(
        ["Suites"],
        ["name", "kind", "members"],
        rows,
        ["Also any combination, such as hue+rotation+linf. No named suite or group has an extra component."],
        is_numeric=False,
    )


def _list_attacks() -> Table:
    from caabench.registry.attacks import ATTACKS, CURVE

    rows = [
        [name, attack.summary, " ".join(f"--{setting.replace('_', '-')}" for setting in attack.settings)]
        for name, attack in ATTACKS.items()
        if name != CURVE
    ]
    return Table(["Attacks"], ["name", "about", "settings"], rows, is_numeric=False)


def _list_filters() -> Table:
    from caabench.filters.filter_file import BUNDLED

    rows = [[name, summary] for name, summary in BUNDLED.items()]
    return Table(
        ["Filters"],
        ["name", "about"],
        rows,
        ["Also a file or directory that `caabench train-filter` wrote."],
        is_numeric=False,
    )
