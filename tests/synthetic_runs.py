"""Run directories with chosen outcomes, written without running an attack."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import toys

import caabench
from caabench.registry.suites import parse_suites
from caabench.storage.manifest import to_ranges
from caabench.storage.outcomes import SCHEMA
from caabench.storage.run_directory import RunDirectory
from caabench.storage.run_index import OutputProbe


@cache
def create_template_manifest():
    return caabench.evaluate(toys.small_cnn(), toys.data(1), suite="hue", attack="fixed", steps=1).manifest


def write_run(
    name,
    indices,
    adversarial_ids=(),
    *,
    suites="full",
    attack="strong",
    image_size=8,
    revision=1,
    settings=None,
    scales=None,
    **changes,
):
    """Write the run directory `name`.

    All clean images are correct; `adversarial_ids` have a witness per suite.
    `scales` maps an image index to the scale of its witness.
    """
    template, indices = create_template_manifest(), np.array(indices)
    attack_specs = [
        replace(
            template.attack_specs[0],
            suite=s.name,
            components=list(s.components),
            attack=attack,
            revision=revision,
            settings=settings or {},
        )
        for s in parse_suites(suites)
    ]
    manifest = replace(
        template,
        model=replace(template.model, name=Path(name).name),
        data=replace(template.data, image_size=[image_size] * 2),
        attack_specs=attack_specs,
        image_ranges=to_ranges(indices),
        **changes,
    )
    directory, probes = RunDirectory(Path(name)), {"model": OutputProbe([], "", 0, 0, 0)}
    constants = {"attack": attack, "seed": 0, "checksum": 0, "label": 0, "clean_prediction": 0}
    with directory.open_for_writing(manifest, lambda _: None, lambda: probes):
        for spec in attack_specs:
            rows = [
                constants
                | {
                    "suite": spec.suite,
                    "image": i,
                    "robust": i not in adversarial_ids,
                    "prediction": int(i in adversarial_ids),
                }
                | {"components": spec.components if i in adversarial_ids else None}
                | {"scale": (scales or {}).get(i)}
                for i in indices.tolist()
            ]
            directory.add(pa.Table.from_pylist(rows, SCHEMA))
    return name


def write_curve_run(name, minimal_scales, *, max_scale=1.0, offset=0, **options):
    """Write a run of `caabench curve`, in which an image with a scale above `max_scale` has no witness."""
    scales = {i: float(scale) for i, scale in enumerate(minimal_scales, offset) if scale <= max_scale}
    indices, settings = (
        range(offset, offset + len(minimal_scales)),
        {"effort": "standard", "max_scale": max_scale},
    )
    return write_run(name, indices, scales, attack="curve", settings=settings, scales=scales, **options)
