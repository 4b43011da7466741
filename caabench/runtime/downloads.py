"""Downloads that retry, resume and lock, and never keep an incomplete or wrong file under its final name."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from caabench.errors import InputError

GOOGLE_DRIVE_URL = "https://drive.google.com/uc?id={}"
_TIMEOUTS = (4, 60)  # seconds to connect, and between bytes
_RETRY_DELAYS = (0.5, 1.0, 2.0)  # seconds; the sequence restarts whenever an attempt adds bytes
_MAX_ATTEMPTS = 50
_MAX_CONFIRMATION_PAGES = 3

_download_seconds = ContextVar("download_seconds", default=0.0)


def get_download_seconds() -> float:
    """The total time that this thread has spent on downloads, which time budgets exclude."""
    return _download_seconds.get()


@contextmanager
def count_download_time() -> Iterator[None]:
    """Add the block's duration to `get_download_seconds`. Nested blocks are counted once."""
    previous_total, start = get_download_seconds(), time.monotonic()
    try:
        yield
    finally:
        _download_seconds.set(previous_total + time.monotonic() - start)


def download_file(url: str, path: Path, validate: Callable[[Path], object]) -> None:
    """Download `url` to `path` unless that exists. `validate` raises InputError for an unusable file."""
    if path.exists():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with count_download_time(), FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():  # another process may have finished while this one waited for the lock
                _Download(url, path).complete(validate)
    except (OSError, InputError) as error:  # requests' errors are OSErrors
        raise InputError(
            f"{path.name} is missing and could not be downloaded ({_describe_error(error)}). Get it from "
            f"{url} and save it as {path}. `--model demo` works offline."
        ) from error


def validate_md5(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual != expected:
        raise InputError(
            f"{path} is damaged: its MD5 is {actual}, not {expected}. Delete it to fetch it again"
        )


class _Download:
    """A resumable download. The bytes received so far (the prefix) are kept in a hidden file."""

    def __init__(self, url: str, path: Path) -> None:
        self._url, self._path = url, path
        self._prefix_path = path.with_name(f".{path.name}.download")
        self._version_path = path.with_name(f".{path.name}.version")

    def complete(self, validate: Callable[[Path], object]) -> None:
        self._transfer_with_retries()
        try:
            validate(self._prefix_path)
            self._prefix_path.replace(self._path)
        finally:
            self._discard_prefix()

    def _transfer_with_retries(self) -> None:
        delays, max_prefix_size = iter(_RETRY_DELAYS), self._get_prefix_size()
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                return self._transfer()
            except requests.RequestException as error:
                if self._get_prefix_size() > max_prefix_size:
                    delays, max_prefix_size = iter(_RETRY_DELAYS), self._get_prefix_size()
                delay = next(delays, None)
                if delay is None or attempt == _MAX_ATTEMPTS or not _is_transient(error):
                    raise
                time.sleep(delay)
        return None

    def _transfer(self) -> None:
        offset = self._get_prefix_size()
        with requests.Session() as session, _open_response(session, self._url, offset) as response:
            is_whole_file = response.status_code == HTTPStatus.OK
            if is_whole_file or self._continues_prefix(response, offset):
                if is_whole_file:
                    self._discard_prefix()
                    self._version_path.write_text(_get_version(response), encoding="utf-8")
                self._append_body(response)
                return
            if not offset:
                raise OSError(f"the server answered HTTP {response.status_code} instead of the whole file")
        self._discard_prefix()
        self._transfer()

    def _continues_prefix(self, response: requests.Response, offset: int) -> bool:
        return (
            response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
            and self._version_path.exists()
            and self._version_path.read_text(encoding="utf-8") == _get_version(response)
        )

    def _append_body(self, response: requests.Response) -> None:
        columns = (TextColumn("{task.description}", markup=False), DownloadColumn(), TimeRemainingColumn())
        total = int(size) if (size := _get_file_size(response)).isdecimal() else None
        with self._prefix_path.open("ab") as file, Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(self._path.name, total=total, completed=file.tell())
            for block in response.iter_content(2**14):
                bar.advance(task, file.write(block))
            file.flush()
            os.fsync(file.fileno())
            if total and file.tell() < total:  # a server may send less than the requested range
                raise requests.exceptions.ChunkedEncodingError

    def _get_prefix_size(self) -> int:
        return self._prefix_path.stat().st_size if self._prefix_path.exists() else 0

    def _discard_prefix(self) -> None:
        self._prefix_path.unlink(missing_ok=True)
        self._version_path.unlink(missing_ok=True)


def _open_response(session: requests.Session, url: str, offset: int) -> requests.Response:
    """Request the bytes from `offset` on, following Google Drive's confirmation page for large files."""
    # gdown.download also does this, but the release that robustbench pins has no timeout.
    from gdown.download import get_url_from_gdrive_confirmation
    from gdown.exceptions import FileURLRetrievalError

    # Ranges count encoded bytes, so the body must not be compressed in transit.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    for _ in range(_MAX_CONFIRMATION_PAGES):
        response = session.get(url, headers=headers, stream=True, timeout=_TIMEOUTS)
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return response
        if response.ok and not response.headers.get("Content-Type", "").startswith("text/html"):
            return response
        page = response.text
        if reason := _find_drive_refusal(page, response.url):
            raise OSError(f"Google Drive refused: {reason}")
        response.raise_for_status()
        try:
            url = get_url_from_gdrive_confirmation(page)
        except FileURLRetrievalError:
            break
    raise OSError("the server sent a web page instead")


def _find_drive_refusal(page: str, final_url: str) -> str | None:
    from bs4 import BeautifulSoup

    if final_url.startswith("https://accounts.google.com/"):
        return "it asks for a sign-in, so there is no public permission to read the file"
    captions = BeautifulSoup(page, "html.parser").select(".uc-error-caption, .uc-error-subcaption")
    return " ".join(word for caption in captions for word in caption.get_text(" ").split())[:500] or None


def _get_version(response: requests.Response) -> str:
    """Identify the remote file's version, so that a download resumes only if the file is unchanged."""
    validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return f"{validator} {_get_file_size(response)}"


def _get_file_size(response: requests.Response) -> str:
    content_range = response.headers.get("Content-Range")
    return content_range.rpartition("/")[2] if content_range else response.headers.get("Content-Length", "")


def _is_transient(error: requests.RequestException) -> bool:
    if isinstance(error, requests.HTTPError):
        status = error.response.status_code
        return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    return not isinstance(error, requests.exceptions.SSLError)


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return "what arrived is damaged or is another file"
    if isinstance(error, requests.exceptions.SSLError):
        return f"TLS failed: {error}"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "no connection"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the transfer broke off; the same command resumes it"
    return str(error)
