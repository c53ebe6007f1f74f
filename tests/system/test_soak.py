import pytest

from lab.servers.faulty import FAULTS
from lab.soak.trial import Trial


@pytest.mark.xdist_group("restarts of Nova")
def test_a_short_soak_comes_right_and_leaks_nothing(cloud, name, tmp_path):
    report = Trial(cloud, tmp_path, seed=1, name=name).run(200)
    local = {"kill -9", "full disk", "corrupt state", "restart of Nova"}
    assert report.faults.keys() >= {*FAULTS, *local}
    assert all(report.work[each] for each in ("tenants", "cleanings", "layouts"))
    assert report.work["restarts of Nova by the agent"] > 1
    assert report.growth == []
