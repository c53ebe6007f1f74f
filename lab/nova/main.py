"""Nova's API, conductor, scheduler and computes in one process. Runs in Nova's environment.

It is Nova's own code and libvirt driver, on the fake libvirt that Nova ships, and it talks to the
lab's Placement. Nova's API is served on loopback, and beside it /lab/<method of Deployment>.
"""

import importlib.metadata
import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from lab.nova import devices

CPUS = 64
PORT, PLACEMENT = sys.argv[1:]
del sys.argv[1:]
IS_OLDEST = importlib.metadata.version("nova").startswith("29.")
if IS_OLDEST:  # It cannot do without eventlet.
    importlib.import_module("nova.monkey_patch")
os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "1"
simple_server: Any = importlib.import_module("wsgiref.simple_server")
# To learn its own address, Nova would open a route to an outside one.
mock.patch("oslo_utils.netutils.get_my_ipv4", return_value="127.0.0.1").start()
mock.patch("oslo_utils.netutils.get_my_ipv6", return_value="::1").start()

base: Any = importlib.import_module("nova.tests.functional.libvirt.base")
CONF: Any = importlib.import_module("nova.conf").CONF
nova: Any = sys.modules["nova"]


def database_for(cells: Any, context: Any) -> Any:
    """A request that names no cell uses the default one, as in a real deployment.

    Nova's fixture gives it the cell that any thread named last. A heartbeat would then look for
    its service in cell0 while a build that found no host is being recorded there.
    """
    return getattr(context, "db_connection", None) or cells._default_ctxt_mgr


def forget_devices() -> None:
    """Drop what a newer Nova keeps for the life of its process."""
    for function in (
        getattr(nova.pci.request, "get_alias_from_config", None),
        nova.virt.libvirt.driver.LibvirtDriver._get_pci_passthrough_devices,
    ):
        if function and hasattr(function, "cache_clear"):
            function.cache_clear()


class Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(self.format(record))


class Deployment(base.ServersTestBase):  # type: ignore[misc]
    ADMIN_API = True
    ADDITIONAL_FILTERS = ["PciPassthroughFilter", "NUMATopologyFilter"]  # noqa: RUF012

    def _setup_services(self) -> None:
        self.placement.fixture.endpoint = PLACEMENT
        self.flags(api_paste_config=f"{sys.prefix}/etc/nova/api-paste.ini", group="wsgi")
        self.flags(cores=-1, ram=-1, instances=-1, group="quota")
        super()._setup_services()

    def runTest(self) -> None:  # noqa: N802
        """The test framework wants one."""

    def begin(self) -> None:
        fixtures = importlib.import_module("nova.tests.fixtures")
        mock.patch.object(fixtures.CellDatabases, "_wrap_get_context_manager", database_for).start()
        self.setUp()
        self.useFixture(fixtures.RealPolicyFixture())
        warnings.simplefilter("ignore")  # Nova's test set-up turns deprecations into errors.
        nova.virt.libvirt.host.Host.get_online_cpus.return_value = set(range(CPUS))
        disk = nova.virt.libvirt.driver.LibvirtDriver._get_local_gb_info
        disk.return_value = {"total": 4096, "used": 0, "free": 4096}
        # The guests have no disks to copy.
        driver = nova.virt.libvirt.driver.LibvirtDriver
        mock.patch.object(driver, "migrate_disk_and_power_off", return_value="{}").start()
        self.errors = Errors()
        logging.getLogger().addHandler(self.errors)

    def compute_start(
        self,
        name: str,
        files: list[str],
        documents: list[str],
        sysroot: str,
        beside: bool,
        qemu: int,
    ) -> str | None:
        """Returns why it did not start.

        Options are global, so the other computes stop, unless this one is to run `beside` them.
        """
        for other in () if beside else list(self.computes):
            self.computes.pop(other).stop()
        self.errors.messages.clear()
        forget_devices()

        def is_physical_function(*fields: str) -> bool:
            path = Path(sysroot, "sys/bus/pci/devices/{}:{}:{}.{}/sriov_totalvfs".format(*fields))
            return path.exists() and int(path.read_text()) > 0

        nova.pci.utils.is_physical_function = is_physical_function
        self.connection = base.fakelibvirt.Connection(
            "qemu:///system",
            version=10_000_000,
            hv_version=qemu,
            hostname=name,
            host_info=base.fakelibvirt.HostInfo(cpu_nodes=2, cpu_cores=CPUS // 2, kB_mem=1 << 30),
        )
        devices.install(self.connection, documents)
        if IS_OLDEST:
            devices.keep_definitions(self.connection)
        try:
            self._configure(files)
            self.start_compute(name, connection=self.connection)
        except Exception as error:
            return "\n".join((f"{type(error).__name__}: {error}", *self.errors.messages))
        return None

    def compute_restart(self, name: str, files: list[str]) -> str | None:
        """Start the same service again with other options. Returns why it did not start."""
        forget_devices()
        try:
            self._configure(files)
            self.restart_compute_service(name)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _configure(self, files: list[str]) -> None:
        CONF.default_config_files = files
        CONF._namespace = CONF._reload_config_files()
        CONF.clear_override("debug")  # Any change of an override drops the cached values.

    def may_move_live(self, source: str, destination: str) -> bool:
        """Whether the conductor lets a live migration go from one hypervisor to the other."""
        tasks = importlib.import_module("nova.conductor.tasks.live_migrate")
        task = mock.Mock(source=source, context=nova.context.get_admin_context())
        task._get_compute_info = partial(tasks.LiveMigrationTask._get_compute_info, task)
        try:
            tasks.LiveMigrationTask._check_compatible_with_source_hypervisor(task, destination)
        except nova.exception.DestinationHypervisorTooOld:
            return False
        return True

    def set_devices(self, documents: list[str]) -> None:
        devices.install(self.connection, documents)

    def refresh(self) -> None:
        """Forget the cached provider tree, as Nova does every five minutes, and report again."""
        for compute in self.computes.values():
            compute.manager.reportclient.clear_provider_cache()
            compute.manager.update_available_resource(nova.context.get_admin_context())

    def tracked(self) -> dict[str, list[Any]]:
        """Each function that a device_spec matches: its type, and that spec's index."""
        (compute,) = self.computes.values()
        tracker = compute.manager.rt.pci_tracker
        specs = tracker.dev_filter
        return {
            each.address: [each.dev_type, specs.specs.index(specs.get_devspec(each))]
            for each in tracker.pci_devs
        }

    def hypervisor(self) -> dict[str, Any]:
        return {
            "guests": {
                each.UUIDString(): each.XMLDesc(0) for each in self.connection._vms.values()
            },
            "mdevs": [each.XMLDesc() for each in self.connection.mdev_info.devices.values()],
        }

    def logged_errors(self) -> list[str]:
        return self.errors.messages


def main() -> None:
    deployment = Deployment()
    try:
        deployment.begin()
    except Exception:  # Nova's fixtures have taken sys.stderr.
        traceback.print_exc(file=sys.__stderr__)
        raise
    api = deployment.api_fixture.app()

    def application(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        if not environ["PATH_INFO"].startswith("/lab/"):
            roles = environ.get("HTTP_X_ROLES", "admin,member,reader")
            environ["HTTP_X_AUTH_USER"] = "admin" if "admin" in roles else "tenant"
            environ["HTTP_X_ROLES"] = roles
            environ["HTTP_X_AUTH_PROJECT_ID"] = deployment.api_fixture.project_id
            reply: Iterable[bytes] = api(environ, respond)
            return reply
        arguments = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        result = getattr(deployment, environ["PATH_INFO"].removeprefix("/lab/"))(**arguments)
        respond("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(result).encode()]

    simple_server.make_server("127.0.0.1", int(PORT), application).serve_forever()


if __name__ == "__main__":
    main()
