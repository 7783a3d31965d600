import pytest

from towpath.embedded import binaries


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.delenv("TOWPATH_POSTGRES_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(binaries, "_USUAL_FOLDERS", ())
