"""A run directory: run.json and append-only outcome files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.files import compute_digest, lock_directory, write_atomically
from caabench.storage import integrity
from caabench.storage.manifest import RUN_FORMAT, Manifest, decode_manifest
from caabench.storage.outcomes import SCHEMA, SUMMARY_COLUMNS, to_frame
from caabench.storage.run_index import (
    INDEX_SCHEMA,
    OutputProbe,
    Request,
    RunIndex,
    decode_index,
    find_incomplete_specs,
    infer_index,
)

ChangeFinder = Callable[["RunDirectory"], str | None]
"""Describes how the model, filter or data of a stored run differ from the present ones, if they do."""


class RunDirectory:
    def __init__(self, path: Path, *, checks_digests: bool = True) -> None:
        self.path = path
        self._manifest_path, self._outcomes_path = path / "run.json", path / "outcomes"
        self._checks_digests = checks_digests
        self._checked_paths: set[Path] = set()
        self._changes: dict[bytes, str | None] = {}

    @classmethod
    def find_for_manifest(cls, parent: Path, manifest: Manifest, find_change: ChangeFinder) -> "RunDirectory":
        """Find the directory <model>-<fingerprint>, which all runs with compatible outcomes share."""
        identity = [
            manifest.model.fingerprint,
            manifest.data.fingerprint,
            manifest.intervals,
            manifest.precision,
            *([manifest.filter.fingerprint, manifest.filter.threshold] if manifest.filter else []),
        ]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
        name = re.sub(r"[^\w.]+", "-", manifest.model.name.partition(" ")[0]).strip("-.")[:60] or "model"
        candidates = (cls(parent / f"{name}-{digest}{f'-{n}' if n > 1 else ''}") for n in count(1))
        return next(
            directory for directory in candidates if directory._find_conflict(manifest, find_change) is None
        )

    def read_manifest(self) -> Manifest:
        with self._read_run_json() as stored:
            return replace(decode_manifest(stored), directory=self.path)

    def read_index(self) -> RunIndex:
        return self._read_stored_index() or infer_index(self.read_manifest(), self.read_outcomes())

    def list_outcome_files(self) -> list[Path]:
        """List the outcome files. Raise InputError if one does not match its digest."""
        # Listed before run.json is read, since a concurrent command writes each digest before its file.
        paths = sorted(self._outcomes_path.glob("[!.]*.parquet"))
        unchecked = [path for path in paths if path not in self._checked_paths]
        if self._checks_digests and unchecked:
            for defect in integrity.find_altered_files(unchecked, self._read_stored_index() or RunIndex()):
                raise InputError(f"{self.path}: {defect}. Delete that file and evaluate again")
            self._checked_paths.update(unchecked)
        return paths

    def read_table(self, path: Path, columns: list[str] | None = None) -> pa.Table:
        with wrap_input_errors(f"{path} is damaged; delete it and evaluate again"):
            return pq.read_table(path, columns=columns, schema=SCHEMA, page_checksum_verification=True)

    def read_tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (self.read_table(path, columns) for path in self.list_outcome_files())

    def read_outcomes(self) -> pd.DataFrame:
        return to_frame(self.read_tables(SUMMARY_COLUMNS))

    def find_file_defects(self) -> list[str]:
        paths, index = self.list_outcome_files(), self._read_stored_index() or RunIndex()
        return [
            *integrity.find_altered_files(paths, index),
            *integrity.find_deleted_files(self._outcomes_path, index),
        ]

    def find_missing_rows(self, outcomes: pd.DataFrame) -> list[str]:
        return list(integrity.find_missing_rows(self.read_manifest(), self.read_index(), outcomes))

    def read_finished_run(self) -> tuple[Manifest, RunIndex, pd.DataFrame]:
        """Read the run. Raise InputError if it was altered, or if its latest command did not finish."""
        manifest, outcomes = self.read_manifest(), self.read_outcomes()
        for defect in integrity.find_invalid_rows(outcomes):
            raise InputError(f"{self.path} is damaged: {defect}")
        index = self._read_stored_index() or infer_index(manifest, outcomes)
        if missing := find_incomplete_specs(manifest, outcomes):
            raise InputError(
                f"{self.path} is a partial run: {' '.join(missing[0].key)} is unfinished. "
                f"The same `{missing[0].command}` command resumes it"
            )
        deleted = integrity.find_deleted_files(self._outcomes_path, index)
        for defect in chain(deleted, integrity.find_missing_rows(manifest, index, outcomes)):
            commands = " or ".join(dict.fromkeys(f"`{spec.command}`" for spec in manifest.all_attack_specs))
            raise InputError(f"{self.path}: {defect}. Repeat the {commands} command that wrote it")
        return manifest, index, outcomes

    @contextmanager
    def open_for_writing(
        self,
        manifest: Manifest,
        find_change: ChangeFinder,
        measure_probes: Callable[[], dict[str, OutputProbe]],
        on_message: Callable[[str], None] = lambda text: None,
    ) -> Iterator[None]:
        """Lock the directory for one command, if the stored run is compatible with `manifest`.

        run.json is first written by `add`, so a command that fails before any outcome leaves it unchanged.
        Outcomes of an older revision of a requested attack are removed, after the run is archived.
        """
        with lock_directory(self.path, lambda: self._find_conflict(manifest, find_change)):
            index, stored_specs = RunIndex(), []
            if self._manifest_path.exists():
                stored = self.read_manifest()
                if outdated_attacks := stored.find_newer_revisions(manifest):
                    archive = self._archive_run()
                    index = archive.read_index().remove_attacks(outdated_attacks)
                    self._delete_outcomes(outdated_attacks)
                    on_message(
                        f"{self.path} has outcomes of an older revision of {', '.join(outdated_attacks)}, "
                        f"which are not reused. The previous run is kept whole in {archive.path}"
                    )
                else:
                    index = self.read_index()
                manifest = manifest.inherit_extensions(stored)
                stored_specs = [s for s in stored.all_attack_specs if s.attack not in outdated_attacks]
            # The attack specs of earlier commands stay listed, since their outcomes are kept.
            earlier_attack_specs = [spec for spec in stored_specs if spec not in manifest.attack_specs]
            self._pending_manifest = replace(manifest, earlier_attack_specs=earlier_attack_specs)
            # Deleted files are dropped, so that their rows are computed again. Formats 1 and 2 gain digests.
            known_digests = index.outcome_digests or {}
            digests = {
                path.name: known_digests.get(path.name) or compute_digest(path)
                for path in self.list_outcome_files()
            }
            self._pending_index = RunIndex(index.requests, digests, index.output_probes or measure_probes())
            yield
            self._write_run_json(is_finished=True)

    def add(self, table: pa.Table) -> None:
        """Write `table` as an outcome file. Its digest is stored first, in case the process is killed."""
        name = ".".join(str(table[column][0].as_py()) for column in integrity.ROW_KEY) + ".parquet"
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
        content = buffer.getvalue()
        digests = {**(self._pending_index.outcome_digests or {}), name: hashlib.sha256(content).hexdigest()}
        self._pending_index = replace(self._pending_index, outcome_digests=digests)
        self._write_run_json(is_finished=False)
        with self._write_atomically(self._outcomes_path / name) as temporary_path:
            temporary_path.write_bytes(content)

    def _archive_run(self) -> "RunDirectory":
        """Copy the run to a subdirectory that is named after run.json, so that a resumed command finds it."""
        archive = RunDirectory(self.path / "superseded" / compute_digest(self._manifest_path)[:8])
        # run.json is copied last, so that an incomplete copy is not a run directory.
        for path in (*self.list_outcome_files(), self._manifest_path):
            if not (copy_path := archive.path / path.relative_to(self.path)).exists():
                with self._write_atomically(copy_path) as temporary_path:
                    shutil.copyfile(path, temporary_path)
        return archive

    def _delete_outcomes(self, attacks: Collection[str]) -> None:
        """Delete the files of `attacks`. This must precede the run.json that states their new revisions."""
        for path in self.list_outcome_files():
            if self.read_table(path, ["attack"])["attack"][0].as_py() in attacks:
                path.unlink()
                self._checked_paths.discard(path)

    def _write_run_json(self, *, is_finished: bool) -> None:
        manifest = self._pending_manifest
        index = self._pending_index.add_request(Request.from_manifest(manifest, is_finished=is_finished))
        text = json.dumps(manifest.to_dict() | {"index": INDEX_SCHEMA.encode(index)}, indent=1)
        with self._write_atomically(self._manifest_path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")

    @contextmanager
    def _read_run_json(self) -> Iterator[dict[str, Any]]:
        if not self._manifest_path.is_file():
            raise InputError(f"{self.path} is not a run directory: it has no run.json")
        with wrap_input_errors(f"{self._manifest_path} is damaged"):
            stored = json.loads(self._manifest_path.read_bytes())
            if stored["format"] > RUN_FORMAT:
                raise InputError(f"{self.path} was written by a newer caabench; upgrade to read it")
            yield stored

    def _read_stored_index(self) -> RunIndex | None:
        with self._read_run_json() as stored:
            return decode_index(stored)

    @contextmanager
    def _write_atomically(self, path: Path) -> Iterator[Path]:
        try:
            with write_atomically(path) as temporary_path:
                yield temporary_path
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise OSError(
                error.errno,
                f"cannot write to {self.path}: {cause}. Its contents are intact, and "
                "the same command resumes from there",
            ) from error

    def _find_conflict(self, manifest: Manifest, find_change: ChangeFinder) -> str | None:
        if self._manifest_path.exists():
            stored = self.read_manifest()
            # An older revision is no conflict, since `open_for_writing` replaces its outcomes.
            conflict = stored.replace_revisions(stored.find_newer_revisions(manifest)).find_conflict(manifest)
            if conflict is None:
                # Cached by the content of run.json, since the comparison runs the model.
                if (run_json := self._manifest_path.read_bytes()) not in self._changes:
                    self._changes[run_json] = find_change(self)
                conflict = self._changes[run_json]
            return conflict and f"holds a run with {conflict}"
        return "is not empty and is not a run directory" if any(self.path.glob("[!.]*")) else None
