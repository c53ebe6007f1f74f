"""The reason codes on which the program itself acts. All others are only shown."""

import enum


class Reason(enum.StrEnum):
    """The code of an error, an obstacle or a condition. It is stable across releases."""

    # Conditions that are true and have nothing to add.
    DISCOVERED = "Discovered"
    SYNCED = "Synced"
    READY = "Ready"

    # Kubernetes.
    HYPERVISOR_MISSING = "HypervisorMissing"
    CRD_MISSING = "CRDMissing"
    SPEC_IMMUTABLE = "SpecImmutable"

    # Placement.
    WAITING_FOR_NOVA = "WaitingForNova"

    # Who has a card.
    NOT_SCHEDULABLE = "GpuNotSchedulable"
    GUESTS_HOLD_GPUS = "GuestsHoldGpus"
    PODS_HOLD_GPUS = "PodsHoldGpus"
    GPUS_ALLOCATED = "GpusAllocated"
    GPUS_OPEN = "GpusOpen"
    PARTITION_ACTIVE = "PartitionActive"

    # Other work.
    OPERATION_IN_PROGRESS = "OperationInProgress"
    CARD_BUSY = "CardBusy"
    FENCE_INEFFECTIVE = "FenceIneffective"

    # The kernel. After DeviceBusy it may still hold the device's lock.
    DEVICE_BUSY = "DeviceBusy"
    DEVICE_REFUSED = "DeviceRefused"
    NOT_PERMITTED = "NotPermitted"


NO_HYPERVISOR = (Reason.HYPERVISOR_MISSING, Reason.CRD_MISSING)


class FaultReason(enum.StrEnum):
    """The reason of a card's health. An Xid's reason is made from its number."""

    GONE = "DeviceGone"
    OFF_BUS = "OffBus"
    NOT_ANSWERING = "NotAnswering"
    RESET_FAILED = "ResetFailed"
    NO_ADDRESS_SPACE = "NoAddressSpace"
    INACCESSIBLE = "Inaccessible"
    UNBIND_STUCK = "UnbindStuck"
    KEEPS_FAILING = "KeepsFailing"
