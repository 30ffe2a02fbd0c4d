import pickle
import shutil
import threading
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torchvision

import mhui_core as mh
from mhui_core.data import downloads

CONTENT = np.random.default_rng(0).bytes(20_000)
CONTENT_MD5 = md5(CONTENT).hexdigest()
BYTES_BEFORE_FAILURE = 1024


class FaultyHandler(BaseHTTPRequestHandler):
    """Serves `server.content`, with the failure that `server.get_fault(offset)` names."""

    def do_GET(self):
        server, content = self.server, self.server.content
        range_header = self.headers["Range"] if server.supports_ranges else None
        offset = int(range_header.removeprefix("bytes=").split("-")[0]) if range_header else 0
        server.offsets.append(offset)
        fault = server.get_fault(offset)
        if fault == "unavailable":
            return self.send_error(503)
        if fault != "stall_before_headers":
            self.send_response(206 if range_header else 200)
            self.send_header("Content-Length", str(len(content) - offset))
            if range_header:
                last = len(content) - 1
                self.send_header("Content-Range", f"bytes {offset}-{last}/{len(content)}")
            self.end_headers()
            self.wfile.write(content[offset:][: BYTES_BEFORE_FAILURE if fault else None])
        if fault in ("stall", "stall_before_headers"):
            server.is_closing.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(downloads, "CHUNK_BYTES", 256)
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyHandler) as server:
        server.content, server.supports_ranges, server.offsets = CONTENT, True, []
        server.get_fault, server.is_closing = lambda offset: None, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/archive.tar.gz"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()


@pytest.fixture
def data_directory(tmp_path, monkeypatch, server):
    """An empty `$MHUI_DATA`, with every official URL redirected to `server`."""
    monkeypatch.setenv("MHUI_DATA", str(tmp_path))
    for cifar in (torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100):
        monkeypatch.setattr(cifar, "url", server.url)
    splits = torchvision.datasets.SVHN.split_list
    for split, (_, filename, _) in splits.items():
        monkeypatch.setitem(splits, split, [server.url, filename, CONTENT_MD5])
    return tmp_path


@pytest.mark.parametrize("fault", ["disconnect", "stall", "stall_before_headers", "unavailable"])
@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_download_recovers_from_a_fault(server, tmp_path, monkeypatch, fault, supports_ranges):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    server.supports_ranges = supports_ranges
    server.get_fault = lambda offset: fault if len(server.offsets) == 1 else None
    downloads.download_file(server.url, tmp_path / "file", CONTENT_MD5)
    assert (tmp_path / "file").read_bytes() == CONTENT
    if supports_ranges and fault in ("disconnect", "stall"):
        assert server.offsets[-1] == BYTES_BEFORE_FAILURE


def test_retries_continue_while_the_file_grows(server, tmp_path):
    server.get_fault = lambda offset: "disconnect"
    downloads.download_file(server.url, tmp_path / "file", CONTENT_MD5)
    assert (tmp_path / "file").read_bytes() == CONTENT


def test_a_complete_file_is_kept(server, tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    server.get_fault = lambda offset: "disconnect"
    downloads.download_file(server.url, tmp_path / "file", CONTENT_MD5)
    assert server.offsets == [0]


def test_a_file_with_the_wrong_checksum_is_deleted(server, tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    with pytest.raises(ValueError, match=CONTENT_MD5):
        downloads.download_file(server.url, tmp_path / "file", CONTENT_MD5)
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("fault", ["disconnect", "unavailable"])
def test_a_download_without_progress_raises_with_the_expected_files(server, data_directory, fault):
    server.supports_ranges, server.get_fault = False, lambda offset: fault
    with pytest.raises(OSError, match=r"train_32x32\.mat and test_32x32\.mat") as error:
        mh.load_dataset("svhn")
    assert str(data_directory) in str(error.value)


def test_a_later_call_resumes_and_leaves_only_the_npz(cifar, server, tmp_path, monkeypatch):
    server.content = Path(create_archive(cifar[0])).read_bytes()
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5(server.content).hexdigest())
    monkeypatch.setenv("MHUI_DATA", str(tmp_path / "new"))
    server.get_fault = lambda offset: "unavailable" if offset else "disconnect"
    with pytest.raises(OSError, match="503"):
        mh.load_dataset("cifar10")
    server.get_fault = lambda offset: None
    assert np.array_equal(mh.load_dataset("cifar10").train.pixels, cifar[1])
    assert server.offsets[-1] == BYTES_BEFORE_FAILURE
    request_count = len(server.offsets)
    mh.load_dataset("cifar10")
    assert len(server.offsets) == request_count
    assert [p.name for p in (tmp_path / "new").iterdir() if p.suffix != ".lock"] == ["cifar10.npz"]


def test_an_npz_in_the_data_directory_is_used(data_directory, make_arrays):
    np.savez(data_directory / "cifar100.npz", **make_arrays())
    assert len(mh.load_dataset("cifar100").train) == 120


def test_a_corrupt_archive_raises_with_the_expected_path(data_directory):
    (data_directory / "cifar-10-python.tar.gz").write_bytes(b"truncated")
    with pytest.raises(OSError, match=r"cifar-10-python\.tar\.gz") as error:
        mh.load_dataset("cifar10")
    assert str(data_directory) in str(error.value)
    assert not (data_directory / "cifar10.npz").exists()


@pytest.mark.parametrize("source", ["svhn", "{}", "{}/test_32x32.mat"])
def test_official_svhn_files_are_read_with_digit_zero_as_label_0(data_directory, source):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3, 2), dtype=np.uint8)
    for split, x in {"train": 255 - pixels, "test": pixels}.items():
        scipy.io.savemat(data_directory / f"{split}_32x32.mat", {"X": x, "y": [[10], [3]]})
    dataset = mh.load_dataset(source.format(data_directory))
    assert dataset.test.labels.tolist() == [0, 3]
    assert np.array_equal(dataset.test.pixels[1], pixels[..., 1])


@pytest.mark.parametrize("byte_count", [0, 100, 1000])
def test_a_truncated_svhn_file_is_named_and_kept(data_directory, byte_count):
    path = data_directory / "train_32x32.mat"
    scipy.io.savemat(path, {"X": np.zeros((32, 32, 3, 2), np.uint8), "y": [[1], [2]]})
    path.write_bytes(start := path.read_bytes()[:byte_count])
    with pytest.raises(OSError, match=r"train_32x32\.mat is truncated"):
        mh.load_dataset("svhn")
    assert path.read_bytes() == start


@pytest.fixture
def cifar(data_directory, monkeypatch):
    """A small set in the official layout, whose checksums stand in for the official ones."""
    planes = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
    train, test = (
        pickle.dumps({"data": x.reshape(4, -1), "labels": [0, 1, 1, 0]}) for x in (planes, ~planes)
    )
    meta = pickle.dumps({"label_names": ["cat", "dog"]})
    (directory := data_directory / "cifar-10-batches-py").mkdir()
    for name, content in {"data_batch_1": train, "test_batch": test, "batches.meta": meta}.items():
        (directory / name).write_bytes(content)
    cifar10 = torchvision.datasets.CIFAR10
    monkeypatch.setattr(cifar10, "train_list", [["data_batch_1", md5(train).hexdigest()]])
    monkeypatch.setattr(cifar10, "test_list", [["test_batch", md5(test).hexdigest()]])
    monkeypatch.setitem(cifar10.meta, "md5", md5(meta).hexdigest())
    return directory, planes.transpose(0, 2, 3, 1)


def create_archive(directory, kind="gztar"):
    archive = shutil.make_archive(
        directory.parent / "cifar-10-python", kind, directory.parent, directory.name
    )
    shutil.rmtree(directory)
    return archive


@pytest.mark.parametrize("kind", [None, "gztar", "tar"])
def test_official_cifar_is_read_by_path_without_writing_and_by_name(cifar, kind):
    directory, pixels = cifar
    path = create_archive(directory, kind) if kind else directory
    before = set(directory.parent.rglob("*"))
    datasets = [mh.load_dataset(path), mh.load_dataset(directory.parent)]
    assert set(directory.parent.rglob("*")) == before
    for dataset in [*datasets, mh.load_dataset("cifar10")]:
        assert np.array_equal(dataset.train.pixels, pixels)
        assert (dataset.classes, dataset.test.labels.tolist()) == (("cat", "dog"), [0, 1, 1, 0])


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_pickle_that_is_not_the_official_one_is_never_loaded(cifar, is_archived, monkeypatch):
    directory, _ = cifar
    (directory / "test_batch").write_bytes(pickle.dumps({}))
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(ValueError, match=r"test_batch.*differs from the official file"):
        mh.load_dataset(create_archive(directory) if is_archived else directory)
