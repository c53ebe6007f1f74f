"""Another writer, which races the agent in both servers and remembers what it has written."""

import contextlib
import random
from collections.abc import Iterator

import requests

from lab.cloud import Cloud

VGPU_PROVIDER = "pci_0000_3b_00_0"


class OtherWriter:
    def __init__(self, cloud: Cloud, name: str, chance: random.Random) -> None:
        self._kubernetes, self._placement = cloud.kubernetes, cloud.placement
        self._cloud = cloud
        self._name = name
        self._card = f"{name}_{VGPU_PROVIDER}"
        self._chance = chance
        self._traits: dict[str, set[str]] = {name: set(), self._card: set()}
        self._spec: set[str] = set()
        self._reason: str | None = None
        self._reserved = 0

    def write(self) -> None:
        """One that loses its race has written nothing."""
        step = self._chance.choice((self._trait, self._spec_trait, self._condition, self._reserve))
        with contextlib.suppress(requests.HTTPError):
            step()

    def losses(self, card_is_fenced: bool) -> Iterator[str]:
        for provider, names in self._traits.items():
            if lost := names - self._placement.traits(provider):
                yield f"{provider} has lost {lost}"
        if lost := self._spec - set(self._hypervisor_traits()):
            yield f"spec.customTraits has lost {lost}"
        if self._cloud.conditions(self._name).get("Ready", {}).get("reason") != self._reason:
            yield "the condition Ready is lost"
        reserved = self._placement.inventories(self._card)["VGPU"]["reserved"]
        if reserved != self._reserved and not card_is_fenced:
            yield f"{self._card} has {reserved} reserved, and not {self._reserved}"

    def reserve_again(self) -> None:
        """After `unfence --force`."""
        self._placement.put(self._card, "inventories", self._inventories(self._reserved))

    def _pick(self) -> str:
        name = f"CUSTOM_OTHER_{self._chance.randrange(20)}"
        self._placement.call("PUT", f"/traits/{name}")
        return name

    def _trait(self) -> None:
        provider, name = self._chance.choice(sorted(self._traits)), self._pick()
        path = self._placement.path(provider, "traits")
        current = self._placement.get(path)
        self._placement.call(
            "PUT", path, current | {"traits": sorted({*current["traits"]} ^ {name})}
        )
        self._traits[provider] ^= {name}

    def _hypervisor_traits(self) -> list[str]:
        return list(self._kubernetes.hypervisor(self._name)["spec"].get("customTraits", ()))

    def _spec_trait(self) -> None:
        name, current = self._pick(), self._kubernetes.hypervisor(self._name)
        traits = sorted({*current["spec"].get("customTraits", ())} ^ {name})
        lock = {"resourceVersion": current["metadata"]["resourceVersion"]}
        patch = {"metadata": lock, "spec": {"customTraits": traits}}
        self._kubernetes.merge(self._kubernetes.path(self._name), patch)
        self._spec ^= {name}

    def _condition(self) -> None:
        """As the operator does: the whole list, under a lock."""
        current, reason = self._kubernetes.hypervisor(self._name), f"R{self._chance.randrange(999)}"
        ready = {"type": "Ready", "status": "True", "reason": reason, "message": ""}
        listed = [each for each in current["status"]["conditions"] if each["type"] != "Ready"]
        listed.append(ready | {"lastTransitionTime": "2026-01-01T00:00:00Z"})
        lock = {"resourceVersion": current["metadata"]["resourceVersion"]}
        patch = {"metadata": lock, "status": {"conditions": listed}}
        self._kubernetes.merge(self._kubernetes.path(self._name) + "/status", patch)
        self._reason = reason

    def _reserve(self) -> None:
        amount = self._chance.randrange(8)
        self._placement.put(self._card, "inventories", self._inventories(amount))
        self._reserved = amount

    def _inventories(self, reserved: int) -> dict[str, dict[str, int]]:
        return {"VGPU": {"total": 16, "max_unit": 16, "reserved": reserved}}
