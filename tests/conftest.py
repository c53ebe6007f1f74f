import hypothesis
import pytest

from lab import hosts, paths

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def shared():
    """Recordings of real servers and deployed schemas, which are not the project's to ship."""
    if not paths.SHARED.is_dir():
        pytest.skip(f"{paths.SHARED} is absent, and with it the recordings of real servers")
    return paths.SHARED


@pytest.fixture
def host(tmp_path):
    return hosts.empty_server(tmp_path / "host")


@pytest.fixture
def mixed(tmp_path):
    return hosts.mixed_server(tmp_path / "mixed")
