import pytest

from tests.support.hub import Cdn, Hub, point_at


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Cdn(tmp_path / "hub") as cdn, Hub(tmp_path / "hub", cdn) as running:
        point_at(running.address, tmp_path / "home", monkeypatch)
        yield running
