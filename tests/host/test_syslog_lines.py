from node_agent.host.kernel_messages import join_syslog_lines, parse
from node_agent.model.signals import Logged


def test_a_message_of_several_lines_counts_as_one_and_hides_no_neighbour():
    lines = [
        "<4>[   12.000001] NVRM: The NVIDIA GPU 0000:3b:00.0",
        "<4>[   12.000001] NVRM: (PCI ID: 10de:1eb8) installed in this system has",
        "<4>[   12.000001] NVRM: fallen off the bus and is not responding to commands.",
        "<4>[   13.000002] eth0: link is up",
        "<4>[   13.000002] NVRM: Xid (PCI:0000:5e:00): 48, pid=1, DBE",
    ]
    found = filter(None, (parse(each, None) for each in join_syslog_lines(lines)))
    assert [(each.kind, str(each.device)) for each in found] == [
        (Logged.PROBE_FAILED, "0000:3b:00.0"),
        (Logged.XID, "0000:5e:00.0"),
    ]
