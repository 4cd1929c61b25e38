"""What counts as inside a bucket's folder. No request is made."""

import types

import fsspec
import pytest

from jaxrl_e2e.storage.bucket.objects import Objects

KEYS = ["bucket/seed10/config.json", "bucket/seed10/leases/1", "bucket/seed10/leases.txt"]


@pytest.mark.parametrize(
    ("run", "folder", "expected"),
    [
        ("seed1", "", []),
        ("seed10", "lease", []),
        ("seed10", "leases", ["leases/1"]),
        ("seed10", "", ["config.json", "leases/1", "leases.txt"]),
    ],
)
def test_a_listing_by_bare_prefix_shows_no_neighbours(monkeypatch, run, folder, expected):
    by_prefix = types.SimpleNamespace(find=lambda path: [x for x in KEYS if x.startswith(path)])
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: by_prefix)
    assert Objects(f"s3://bucket/{run}").names(folder) == expected
