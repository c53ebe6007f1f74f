"""The results of the fabric's operations."""

from node_agent.agent.changes import Changes
from node_agent.documents import Document
from node_agent.features.fabric.status_documents import PartitionStatus


class Partitions(Document):
    """A list of the board's partitions."""

    partitions: list[PartitionStatus]
    warnings: list[str]


class Deactivation(Changes):
    """The result of changing one partition."""

    partition_id: int


class Activation(Deactivation):
    """The result of an activation: the partition and its GPUs."""

    gpus: list[str]


class Recovery(Changes):
    """The result of a recovery, with the partitions that are active after it."""

    active: list[int]
