"""What is switched on and cannot work is a finding before any card waits for it."""

import pytest

from node_agent.state.instance import Instance


def test_a_command_that_cannot_be_run(site):
    site.switch_on(command="/opt/site/check --quick")
    assert "/opt/site/check" in site.findings()["CLEANING_COMMAND_MISSING"]
    site.command("true")
    assert "CLEANING_COMMAND_MISSING" not in site.findings()


@pytest.mark.parametrize(
    ("options", "lacks", "drop_in"),
    [
        ({"cleaning": {"enabled": True}}, "writeSysfs", "cleaning.conf"),
        ({"cleaning": {"enabled": True}}, "sysAdmin", "cleaning.conf"),
        ({"layout": {"file": "/etc/node-agent/layout.yaml"}}, "writeSysfs", "layout.conf"),
        ({"vfio": {"bind": "0000:b1:00.0"}}, "writeSysfs", "vfio.conf"),
        ({"vfio": {"bind": "0000:b1:00.0"}}, "sysAdmin", None),
        ({}, "writeSysfs", None),
    ],
)
def test_doctor_knows_what_the_running_service_may_not_do(site, options, lacks, drop_in):
    site.json("sync")
    site.agent.configure(**options)
    service = Instance(str(site.agent.state_path))
    service.take_for_service(str(site.host.root), (lacks,))
    try:
        found = site.findings().get("SERVICE_NOT_PERMITTED")
    finally:
        service.release()
    assert drop_in in found if drop_in else found is None
    assert "SERVICE_NOT_PERMITTED" not in site.findings()
