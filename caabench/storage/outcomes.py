"""The schema of the outcome files: one row for each image, suite, attack and seed.

The version is that of run.json. Columns that an earlier format lacks are read as null.
"""

from collections.abc import Iterable

import pandas as pd
import pyarrow as pa

SCHEMA = pa.schema(
    {
        "suite": pa.string(),
        "attack": pa.string(),
        "seed": pa.int64(),
        "image": pa.int64(),
        "checksum": pa.int64(),
        "label": pa.int64(),
        "clean_prediction": pa.int64(),
        "prediction": pa.int64(),
        "robust": pa.bool_(),
        "components": pa.list_(pa.string()),
        "values": pa.list_(pa.float32()),
        "noise": pa.binary(),
        # For the attack `curve`: the least scale of the run's intervals that contains the witness. Else null.
        "scale": pa.float64(),
        "forward_passes": pa.int64(),
        "backward_passes": pa.int64(),
        "seconds": pa.float64(),
        # The filter's score minus its threshold. Null without a filter, and in format 1.
        "clean_excess": pa.float64(),
        "witness_excess": pa.float64(),
        "final_excess": pa.float64(),
        # Why a registered attack's result is outside the threat model, and so does not count. Else null.
        "violation": pa.string(),
        # `sketch_outputs` of the clean logits. Null for a randomised model, and before format 3.
        "clean_outputs": pa.list_(pa.float32()),
    }
)
SUMMARY_COLUMNS = [name for name in SCHEMA.names if name not in ("noise", "clean_outputs")]
"""The columns that reports need. The others account for most of the file size."""


def to_frame(tables: Iterable[pa.Table], columns: list[str] = SUMMARY_COLUMNS) -> pd.DataFrame:
    return pa.concat_tables(table.select(columns) for table in (SCHEMA.empty_table(), *tables)).to_pandas()
