import itertools
import shutil

from lab import hosts
from node_agent.host.scan import scan
from node_agent.host.sysroot import Directory
from node_agent.policy.classify import GpuRules


class Unplugging(Directory):
    """A real tree, from which a card is pulled just before the scan's nth read."""

    def __init__(self, host, address, at):
        super().__init__(str(host.root))
        self.host, self.address, self.countdown = host, address, at

    def read(self, path, *limit):
        self.countdown -= 1
        if self.countdown == 0:
            self.host.remove(self.address)
        return super().read(path, *limit)


def test_a_card_pulled_at_any_point_of_a_scan_is_whole_or_absent(host):
    hosts.add_a100(host, "0000:ca:00.0")
    outcomes = set()
    for at in itertools.count(1):
        hosts.add_a2(host, "0000:17:00.0", vfs=2)
        before = scan(Directory(str(host.root)), GpuRules()).gpus
        root = Unplugging(host, "0000:17:00.0", at)
        found = scan(root, GpuRules())
        if root.countdown > 0:
            break
        assert found.gpus in (before, before[1:])
        assert not found.unidentified
        outcomes.add(len(found.gpus))
    assert outcomes == {1, 2}


def test_an_mdev_that_is_removed_during_a_scan_is_no_warning(mixed):
    class Removing(Directory):
        def readlink(self, path):
            if path.endswith(f"{hosts.MDEV}/mdev_type"):
                shutil.rmtree((mixed.root / path).parent, ignore_errors=True)
            return super().readlink(path)

    found = scan(Removing(str(mixed.root)), GpuRules())
    assert (found.warnings, [gpu.mdevs for gpu in found.gpus if gpu.mdevs]) == ((), [])
