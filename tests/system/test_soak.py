from lab.servers.faulty import FAULTS
from lab.soak.trial import Trial


def test_a_short_soak_comes_right_and_leaks_nothing(cloud, name, tmp_path):
    report = Trial(cloud, tmp_path, seed=1, name=name).run(100)
    assert report.faults.keys() >= {*FAULTS, "kill -9", "full disk", "corrupt state"}
    assert report.growth == []
