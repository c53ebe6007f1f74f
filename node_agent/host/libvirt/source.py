"""Finds libvirt, reads it, and reconnects. A failure keeps the last good view."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from node_agent.model.text import one_line
from node_agent.model.virt import GuestActivity, LibvirtReading, LibvirtStatus, LibvirtView
from node_agent.policy.classify import GpuRules

if TYPE_CHECKING:
    from node_agent.host.libvirt.session import Session

SYSTEM_URIS = ("qemu:///system", "ch:///system")

_NOT_INSTALLED = LibvirtReading(
    LibvirtStatus.NOT_INSTALLED,
    problem="libvirt-python is not installed, so guests, node devices and domain capabilities "
    "are unknown. Install hypervisor-node-agent[libvirt].",
)


class LibvirtSource:
    """A reader of every libvirt URI that answers.

    Its calls can block for ever, so it belongs on a thread that nothing waits for.
    """

    def __init__(
        self, uris: Sequence[str], on_event: Callable[[str | None], None] | None = None
    ) -> None:
        self._uris = uris
        self._on_event = on_event
        self._sessions: list[Session] = []
        self._answered: set[str] = set()
        self._preferred: str | None = None
        self._last_good: LibvirtView | None = None

    def read(self, rules: GpuRules) -> LibvirtReading:
        try:
            from node_agent.host.libvirt import session
        except ImportError:
            return _NOT_INSTALLED
        while True:
            fresh = not self._sessions
            try:
                if fresh:
                    self._connect()
                views = {each.uri: each.read(rules) for each in self._sessions}
            except (session.LibvirtError, ConnectionError, ValueError) as error:
                self.close()
                if fresh:  # If an old connection failed, reconnect: the daemon may be back.
                    return self.failure(str(error))
            else:
                # The hypervisor's daemon never reconnects a client to a restarted virtnodedevd.
                if not fresh and any(each.lacks_node_devices for each in self._sessions):
                    self.close()
                    continue
                self._last_good = self._combine(views)
                return LibvirtReading(LibvirtStatus.CONNECTED, self._last_good)

    def read_activity(self) -> list[GuestActivity]:
        """Ask what each domain is doing, over connections that are closed again."""
        try:
            from node_agent.host.libvirt import session
        except ImportError:
            raise ConnectionError(_NOT_INSTALLED.problem) from None
        try:
            self._connect()
            return [guest for opened in self._sessions for guest in opened.read_activity()]
        except (session.LibvirtError, ValueError) as error:
            raise ConnectionError(one_line(str(error))) from None
        finally:
            self.close()

    def failure(self, cause: str) -> LibvirtReading:
        return LibvirtReading(
            LibvirtStatus.UNREACHABLE,
            self._last_good,
            f"libvirt at {' or '.join(self._uris)} cannot be read ({one_line(cause)}), so the "
            "guests are unknown. Check that it runs, and [libvirt] uri.",
        )

    def close(self) -> None:
        while self._sessions:
            self._sessions.pop().close()

    def _connect(self) -> None:
        from node_agent.host.libvirt import session

        if self._on_event:
            session.start_event_loop()
        failures = []
        for uri in self._uris:
            try:
                opened = session.Session(uri)
            except session.LibvirtError as error:
                if uri in self._answered:
                    raise  # Its guests may still exist, so it cannot be skipped.
                failures.append(str(error))
                continue
            self._sessions.append(opened)
            self._answered.add(uri)
            if self._on_event:
                opened.subscribe(self._on_event)
        if not self._sessions:
            raise ConnectionError(failures[0])

    def _combine(self, views: dict[str, LibvirtView]) -> LibvirtView:
        """Merge the views. Every guest counts, and a driver that has guests is the backend."""
        in_use = [uri for uri, view in views.items() if view.guests]
        if in_use and self._preferred not in in_use:
            self._preferred = in_use[0]
        chosen = self._preferred or next(iter(views))
        if len(views) == 1:
            return views[chosen]
        guests = (guest for view in views.values() for guest in view.guests)
        advice = f"Both {' and '.join(views)} answer; using {chosen}. Set [libvirt] uri to choose."
        return replace(
            views[chosen],
            guests=tuple(sorted(guests, key=lambda guest: guest.id)),
            warnings=(*views[chosen].warnings, advice),
        )
