"""Carries out each request once, and only while it is fresh: it must not clear a later fault."""

import logging

import msgspec

from node_agent.agent import fencing
from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.documents import to_json
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.policy.health import manual
from node_agent.status import UnfenceAnswer, UnfenceRequest

LOG = logging.getLogger(__name__)

_FRESH_SECONDS = 120.0


class UnfenceController(Reconciler):
    """A request from before the service's start is refused, so none needs to be stored."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._started = agent.runner.clock.time()
        self._answer: UnfenceAnswer | None = None
        self._seen: set[str] = set()

    def start(self) -> None:
        def on_hypervisor() -> None:
            if (request := self._request()) and request.id not in self._seen:
                self._agent.runner.controller("unfence", self._reconcile).wake()

        self._agent.observed.hypervisor.subscribe(on_hypervisor)

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        request, answer = self._request(), self._answer
        is_asked_for = request and answer and request.id == answer.id
        return StatusPart({"unfenceAnswer": to_json(answer)} if is_asked_for else {})

    def _request(self) -> UnfenceRequest | None:
        facts = self._agent.observed.hypervisor.value
        if not (facts and facts.unfence_annotation):
            return None
        try:
            request = msgspec.json.decode(facts.unfence_annotation, type=UnfenceRequest)
        except msgspec.DecodeError:
            return None
        return msgspec.structs.replace(request, id=one_line(request.id, 64))

    def _reconcile(self) -> Requeue:
        request = self._request()
        if request and request.id not in self._seen:
            self._seen.add(request.id)
            try:
                self._answer = self._carry_out(request)
            except AgentError as error:
                self._answer = UnfenceAnswer(request.id, "", [str(error)])
            self._agent.publishing.status_has_changed()
        return DONE

    def _carry_out(self, request: UnfenceRequest) -> UnfenceAnswer:
        now = self._agent.runner.clock.time()
        if request.time < self._started or abs(now - request.time) > _FRESH_SECONDS:
            problem = (
                "The request is not carried out, since it is old or from before the service's "
                "start. Compare the two machines' clocks, and run the command again."
            )
            return UnfenceAnswer(request.id, "", [problem])
        flags = request.force, request.clear_faults
        result: fencing.FenceChanges | fencing.GpuChanges
        if request.address == manual.ALL:
            result = fencing.unfence_all.run(self._agent, fencing.UnfenceAllArguments(*flags))
        else:
            arguments = fencing.UnfenceArguments(request.address, *flags)
            result = fencing.unfence.run(self._agent, arguments)
        LOG.info("`unfence` has been run through the Hypervisor. %s", result.message)
        return UnfenceAnswer(request.id, result.message, [each.message for each in result.errors])
