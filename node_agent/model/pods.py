"""The devices that the kubelet has given to pods."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True, slots=True)
class PodDevices:
    """What one container has of one resource."""

    namespace: str
    name: str
    container: str
    resource: str
    ids: tuple[str, ...]

    @property
    def pod(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class PodReading:
    devices: tuple[PodDevices, ...] = ()
    """The last good answer."""
    kubelet: str | None = None
    """Tells one run of the kubelet from the next. A new one lists no pods until it has synced."""
    problem: str | None = None
