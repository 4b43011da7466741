"""Named data sets and zoo files, against a server on loopback."""

import hashlib
import io
import pickle
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision.datasets import CIFAR10, CIFAR100, SVHN

from caabench import InputError
from caabench.data.loading import load_data
from caabench.runtime.downloads import download_file, validate_md5

PIXELS = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)


def md5(content):
    return hashlib.md5(content).hexdigest()


@dataclass
class Answer:
    content: bytes
    content_type: str = "application/octet-stream"
    status: int = 200
    max_bytes: int | None = None
    """The connection closes after so many bytes of the body."""
    honours_range: bool = True
    etag: str = "first"
    delay: float = 0


@pytest.fixture
def serve():
    """Registers the answers to successive requests for a path. The last one repeats."""
    answers, requested_paths, offsets = {}, [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            queue = answers[self.path]
            answer = queue.pop(0) if len(queue) > 1 else queue[0]
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
            requested_paths.append(self.path)
            offsets.append(offset)
            time.sleep(answer.delay)
            offset, size = offset * answer.honours_range, len(answer.content)
            self.send_response((206 if offset < size else 416) if offset else answer.status)
            if 0 < offset < size:
                self.send_header("Content-Range", f"bytes {offset}-{size - 1}/{size}")
            self.send_header("Content-Type", answer.content_type)
            self.send_header("Content-Length", str(len(answer.content[offset:])))
            self.send_header("ETag", answer.etag)
            self.end_headers()
            self.wfile.write(answer.content[offset:][: answer.max_bytes])

        def log_message(self, *args):
            pass

    def add(path, *sequence):
        answers[path] = [Answer(item) if isinstance(item, bytes) else item for item in sequence]
        return f"http://127.0.0.1:{server.server_port}{path}"

    add.select_outcomes, add.offsets = requested_paths, offsets
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield add
        server.shutdown()


def fetch_weights(url):
    download_file(url, Path("store/file.pt"), lambda path: validate_md5(path, md5(b"weights")))


def fetch_unchecked(url):
    download_file(url, Path("store/file.pt"), lambda path: None)
    return Path("store/file.pt").read_bytes()


BLOCK = 2**14
LARGE_FILE = np.random.default_rng(0).bytes(10 * BLOCK)
QUOTA_PAGE = (
    b'<p class="uc-error-caption">Sorry, you can&#39;t download this file.</p>'
    b'<p class="uc-error-subcaption">Too many users have viewed or downloaded this file recently.</p>'
)


@pytest.mark.parametrize(
    ("answer", "cause", "request_count"),
    [
        (Answer(b"<html>Welcome</html>", "text/html"), "web page", 1),
        (Answer(QUOTA_PAGE, "text/html"), "can't download this file. Too many users", 1),
        (Answer(QUOTA_PAGE, "text/html", 403), "Too many users", 1),
        (Answer(b"", status=404), "404", 1),
        (Answer(b"", status=503), "503", 4),
        (Answer(b"weights", max_bytes=0), "broke off", 4),
        (Answer(b"other"), "damaged", 1),
    ],
)
def test_a_bad_download_is_never_kept(serve, answer, cause, request_count):
    url = serve("/file", answer)
    with pytest.raises(InputError, match=f"{cause}.*Get it from {url} and save it as store.file.pt"):
        fetch_weights(url)
    assert len(serve.select_outcomes) == request_count and not Path("store/file.pt").exists()
    fetch_weights(serve("/file", b"weights"))
    assert Path("store/file.pt").read_bytes() == b"weights"


def test_broken_transfer_resumes_for_as_long_as_it_advances(serve):
    assert fetch_unchecked(serve("/file", Answer(LARGE_FILE, max_bytes=BLOCK))) == LARGE_FILE
    assert serve.offsets == list(range(0, len(LARGE_FILE), BLOCK))


@pytest.mark.parametrize(
    ("later_answer", "expected_offsets"),
    [
        (Answer(LARGE_FILE), [3 * BLOCK]),
        (Answer(LARGE_FILE, honours_range=False), [3 * BLOCK]),
        (Answer(LARGE_FILE[::-1], etag="second"), [3 * BLOCK, 0]),
        (Answer(LARGE_FILE[:BLOCK]), [3 * BLOCK, 0]),
    ],
    ids=["unchanged", "no range support", "changed", "shorter"],
)
def test_later_call_resumes_only_the_same_file(serve, later_answer, expected_offsets):
    outage = Answer(b"", status=503, honours_range=False)
    with pytest.raises(InputError, match="503"):
        fetch_unchecked(serve("/file", Answer(LARGE_FILE, max_bytes=3 * BLOCK), outage))
    serve.offsets.clear()
    assert fetch_unchecked(serve("/file", later_answer)) == later_answer.content
    assert serve.offsets == expected_offsets


def test_concurrent_callers_share_one_download(serve):
    url = serve("/file", Answer(LARGE_FILE, delay=0.2))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(fetch_unchecked, [url] * 3)) == [LARGE_FILE] * 3
    assert len(serve.select_outcomes) == 1


def test_drives_confirmation_page_is_passed_and_a_file_comes_once(serve):
    action = serve("/download?id=7", b"weights").partition("?")[0]
    form = f'<form id="download-form" action="{action}"><input type="hidden" name="id" value="7"></form>'
    for _ in range(2):
        fetch_weights(serve("/uc", Answer(form.encode(), "text/html")))
    assert Path("store/file.pt").read_bytes() == b"weights"
    assert serve.select_outcomes == ["/uc", "/download?id=7"]


@pytest.mark.parametrize(
    ("name", "kind", "key"), [("cifar10", CIFAR10, "labels"), ("cifar100", CIFAR100, "fine_labels")]
)
def test_cifar_is_downloaded_checked_and_unpacked(serve, monkeypatch, name, kind, key):
    files = {
        "train": pickle.dumps({"data": PIXELS[:1].reshape(1, -1), key: [9]}),
        "test": pickle.dumps({"data": PIXELS.reshape(3, -1), key: [3, 8, 0]}),
        "meta": pickle.dumps({"names": ["a"]}),
    }
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for file, content in files.items():
            member = tarfile.TarInfo(f"{kind.base_folder}/{file}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(kind, "url", serve("/cifar.tar.gz", packed.getvalue()))
    monkeypatch.setattr(kind, "tgz_md5", md5(packed.getvalue()))
    monkeypatch.setattr(kind, "meta", {"filename": "meta", "key": "names", "md5": md5(files["meta"])})
    for split in ("train", "test"):
        monkeypatch.setattr(kind, f"{split}_list", [[split, md5(files[split])]])
    dataset = load_data(name.upper(), "data")
    assert torch.equal(dataset.load(np.arange(3)), torch.from_numpy(PIXELS) / 255)
    assert dataset.labels.tolist() == [3, 8, 0]
    assert load_data(name, "data", "train").labels.tolist() == [9]
    assert len(serve.select_outcomes) == 1
    Path("data", kind.base_folder, "test").write_bytes(b"torn")
    with pytest.raises(InputError, match="damaged"):
        load_data(name, "data")


def test_svhn_calls_the_digit_zero_ten(serve, monkeypatch):
    savemat(
        stored := io.BytesIO(), {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.array([[5], [10], [1]], np.uint8)}
    )
    entry = [serve("/test.mat", stored.getvalue()), "test_32x32.mat", md5(stored.getvalue())]
    monkeypatch.setitem(SVHN.split_list, "test", entry)
    dataset = load_data("svhn")
    assert torch.equal(dataset.load(np.arange(3)), torch.from_numpy(PIXELS) / 255)
    assert dataset.labels.tolist() == [5, 0, 1]


def test_tiny_imagenet_takes_its_labels_from_the_annotations(serve, monkeypatch):
    Image.new("RGB", (64, 64)).save(picture := io.BytesIO(), "jpeg")
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        lines = "val_0.JPEG\tn12267677\t0\t0\t9\t9\nval_1.JPEG\tn01443537\t0\t0\t9\t9\n"
        archive.writestr("tiny-imagenet-200/val/val_annotations.txt", lines)
        for number in range(2):
            archive.writestr(f"tiny-imagenet-200/val/images/val_{number}.JPEG", picture.getvalue())
    source = serve("/tiny.zip", packed.getvalue()), md5(packed.getvalue())
    monkeypatch.setattr("caabench.data.named.TINY_IMAGENET", source)
    assert load_data("tiny-imagenet").get_labels(200).tolist() == [199, 0]


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (("--model", "madry"), ("Engstrom2019Robustness.pt", "drive.google.com", "cifar10/Linf")),
        (
            ("--model", "demo", "--data", "cifar10"),
            ("cifar-10-python.tar.gz", "cs.toronto.edu", "save it as"),
        ),
        (("--model", "demo", "--data", "imagenet"), ("image-net.org", "--data-dir")),
    ],
)
def test_with_no_network_the_error_says_what_to_get_and_where_to_put_it(cli, arguments, causes):
    cli("evaluate", *arguments).assert_rejected(*causes, "`--model demo` works offline")
