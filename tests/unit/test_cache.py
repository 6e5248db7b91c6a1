import errno
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_backend.autotune.task import Decision
from cutlass_backend.errors import CacheError, FormatError
from cutlass_backend.jit import housekeeping
from cutlass_backend.jit.cache import Cache, Kind, unseal

A, B, C = "a" * 32, "b" * 32, "c" * 32


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path / "cache ü")
    cache.write(Kind.BINARY, A, b"x" * 1000)
    cache.store(Kind.DECISION, B, Decision(reason="slower"))
    return cache


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(payload=st.binary(max_size=200), where=st.integers(0), truncate=st.booleans())
def test_any_damage_is_noticed(tmp_path_factory, payload, where, truncate):
    cache = Cache(tmp_path_factory.mktemp("damage"))
    cache.write(Kind.BINARY, A, payload)
    content = bytearray(cache.path(Kind.BINARY, A).read_bytes())
    assert (unseal(A, bytes(content)), unseal(B, bytes(content))) == (payload, None)
    where %= len(content)
    content[where] ^= 1
    cache.path(Kind.BINARY, A).write_bytes(content[:where] if truncate else content)
    assert cache.read(Kind.BINARY, A) is None


class Bomb:
    def __reduce__(self):
        return (exit, ())


@pytest.mark.parametrize(
    "payload", [pickle.dumps(Bomb()), b'{"variant": "exit()"}', b'{"x": 1}', b"[" * 10**5, b"\xff"]
)
def test_a_record_of_the_wrong_form_is_a_miss(cache, payload):
    cache.write(Kind.DECISION, B, payload)
    assert cache.load(Kind.DECISION, B, Decision) is None


def test_a_key_cannot_name_another_file(cache):
    with pytest.raises(FormatError):
        cache.read(Kind.BINARY, "../locks")


def test_a_full_disk_keeps_the_old_entry(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(CacheError, match="No space left"):
        cache.write(Kind.BINARY, A, b"new")
    assert cache.read(Kind.BINARY, A) == b"x" * 1000
    assert list((cache.root / "partial").iterdir()) == []


def test_pruning_takes_old_binaries_first(cache):
    cache.write(Kind.BINARY, C, b"y" * 1000)
    for kind, key, age in ((Kind.DECISION, B, 1), (Kind.BINARY, A, 2), (Kind.BINARY, C, 3)):
        os.utime(cache.path(kind, key), (age, age))
    cache.read(Kind.BINARY, A)
    assert [item.path.name for item in housekeeping.prune(cache, 0, spare_recent=True)] == [C, B]
    assert [item.path.name for item in housekeeping.prune(cache, 1065)] == [A]


def test_clearing_leaves_other_files(cache):
    (cache.directory / "notes.txt").write_text("mine")
    housekeeping.clear(cache)
    assert (housekeeping.items(cache), (cache.directory / "notes.txt").read_text()) == ([], "mine")


def test_export_and_import(cache, tmp_path):
    cache.path(Kind.BINARY, C).write_bytes(b"damaged")
    assert housekeeping.export(cache, tmp_path / "a.zip") == 2
    shutil.rmtree(cache.directory)
    other = Cache(tmp_path / "other")
    assert housekeeping.import_(other, tmp_path / "a.zip") == 2
    assert other.load(Kind.DECISION, B, Decision) == Decision(reason="slower")
    assert other.read(Kind.BINARY, A) == b"x" * 1000


@pytest.mark.parametrize(
    "name", ["../evil", "{tmp}/evil", f"v1/binaries/../../../{A}", f"v1/../{A}", f"v9/binaries/{A}", f"v1/binaries/{C}"]
)
def test_a_bad_member_refuses_the_whole_archive(cache, tmp_path, name):
    housekeeping.export(cache, tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr(name.format(tmp=tmp_path), cache.path(Kind.BINARY, A).read_bytes())
    before = set(tmp_path.rglob("*"))
    with pytest.raises(CacheError, match=r"not an entry|damaged"):
        housekeeping.import_(Cache(tmp_path / "other"), tmp_path / "a.zip")
    assert set(tmp_path.rglob("*")) == before


def test_a_damaged_archive_is_refused_or_read_right(cache, tmp_path):
    housekeeping.export(cache, tmp_path / "a.zip")
    whole, refused = (tmp_path / "a.zip").read_bytes(), 0
    for where in range(0, len(whole), 3):
        for content in (whole[:where], whole[:where] + bytes([whole[where] ^ 0x55]) + whole[where + 1 :]):
            (tmp_path / "b.zip").write_bytes(content)
            try:
                housekeeping.import_(cache, tmp_path / "b.zip")
            except CacheError:
                refused += 1
            assert cache.read(Kind.BINARY, A) == b"x" * 1000
    assert refused > len(whole) / 3
