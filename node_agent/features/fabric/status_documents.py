"""The feature's share of the Hypervisor's status."""

from node_agent.documents import SparseDocument
from node_agent.features.fabric.model import PartitionState


class PartitionStatus(SparseDocument):
    """One partition, as in `status.gpu.partitions`."""

    partition_id: int
    size: int
    modules: list[int]
    gpus: list[str]
    state: PartitionState
    offered: bool
    why_not: str | None = None
    holder: dict[str, str] | None = None
    activated_by_agent: bool | None = None
