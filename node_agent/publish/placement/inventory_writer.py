"""Writes many providers' inventories as quickly as the credentials allow, as for a card's VFs."""

from collections.abc import Sequence

from node_agent.clients.placement import PlacementClient
from node_agent.model.errors import AgentError, BadInput, Stale
from node_agent.model.provider import Provider
from node_agent.threads import side_by_side

_AT_ONCE = 8


class InventoryWriter:
    """Uses one request to the reshaper, or without the service role, several side by side."""

    def __init__(self, client: PlacementClient) -> None:
        self._client = client
        self._may_reshape = True

    def write(self, wanted: Sequence[Provider], may_reshape: bool) -> list[Provider | AgentError]:
        """Return each provider as it is afterwards, or the error that it has met."""
        if len(wanted) == 1:
            return [self._write_one(wanted[0])]
        if may_reshape and self._may_reshape:
            try:
                return [*self._client.set_all_inventories(wanted)]
            except BadInput:
                self._may_reshape = False
            except AgentError as error:
                return [error] * len(wanted)
        outcomes: list[Provider | AgentError] = []
        while len(outcomes) < len(wanted) and all(isinstance(each, Provider) for each in outcomes):
            outcomes += side_by_side("fence", self._write_one, wanted[len(outcomes) :][:_AT_ONCE])
        not_sent = Stale("PlacementConflict", "An earlier write has failed", "Try again.")
        return outcomes + [not_sent] * (len(wanted) - len(outcomes))

    def _write_one(self, provider: Provider) -> Provider | AgentError:
        try:
            return self._client.set_inventories(provider, provider.inventories)
        except AgentError as error:
            return error
