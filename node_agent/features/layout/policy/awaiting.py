"""Keeps a card that has been reshaped waiting until Nova offers exactly what it is."""

from dataclasses import dataclass, replace

from node_agent.features.layout.model import Restart, RestartStage, State
from node_agent.features.layout.policy import describing, nova_offer
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.text import listed, one_line
from node_agent.policy.doctor.context import AuditContext

REGENERATE = "Run `node-agent generate nova-conf --output FILE`, and restart nova-compute."
RESTART = "Restart nova-compute. Guests keep running."


@dataclass(frozen=True, slots=True)
class NovaProcess:
    """When nova-compute started, and when its GPU options last changed. None is unknown."""

    started: float | None = None
    edited: tuple[float, str] | None = None
    """The time and the file."""

    def stale_file(self) -> str | None:
        is_stale = self.started is not None and self.edited and self.edited[0] > self.started
        return self.edited[1] if self.edited and is_stale else None

    def predates(self, time: float | None) -> bool:
        return self.started is not None and time is not None and self.started < time


@dataclass(frozen=True, slots=True)
class _Lag:
    cause: str
    remedy: str
    stale_providers: tuple[str, ...] = ()


def is_unconfigured(plan: CardPlan, context: AuditContext) -> bool:
    """Whether the card has its layout, and Nova's options offer something else."""
    if not (plan.has_shape and plan.wanted and context.config_is_whole):
        return False
    record = replace(plan.card.record, shape=plan.wanted)
    is_novas = all(
        owner.in_placement for owner in context.snapshot.usage.cards[plan.address].owners
    )
    is_novas &= not context.is_cyborgs(plan.address)
    return is_novas and bool(nova_offer.in_options(context, plan.card.gpu, plan.wanted, record))


def with_nova(
    plan: CardPlan, context: AuditContext, nova: NovaProcess, restart: Restart | None
) -> CardPlan:
    """Add what Nova has yet to do. `restart` is None where the site restarts Nova."""
    lag = _lag(plan, context, nova)
    # While Nova starts, one card's providers can be right before all else is.
    if lag is None and restart and restart.stage.has_touched_nova:
        lag = _Lag("nova-compute has yet to report the whole host", "")
    if lag is None:
        return plan
    plan = replace(plan, nova_lag=lag.cause, stale_providers=lag.stale_providers)
    if not (plan.has_shape or plan.state is State.UNMANAGED):
        return plan
    if restart and restart.stage in (RestartStage.FAILED, RestartStage.REFUSED):
        return replace(plan, state=State.FAILED, message=restart.message)
    remedy = (restart.message or "The agent restarts nova-compute.") if restart else lag.remedy
    return replace(plan, state=State.WAITING, message=f"It waits for Nova: {lag.cause}. {remedy}")


def lag_of(plan: CardPlan, context: AuditContext, nova: NovaProcess) -> str | None:
    lag = _lag(plan, context, nova)
    return lag.cause if lag else None


def _lag(plan: CardPlan, context: AuditContext, nova: NovaProcess) -> _Lag | None:
    gpu = plan.card.gpu
    snapshot = context.snapshot
    is_laid_out = plan.has_shape and plan.wanted is not None
    shape = plan.wanted if plan.wanted and is_laid_out else describing.actual(plan.card, False)
    record = replace(plan.card.record, shape=shape)
    if obstacle := context.host.nova.obstacle:
        return _Lag(obstacle.message.rstrip("."), obstacle.remedy)
    if context.config_is_whole:
        offered = nova_offer.in_options(context, gpu, shape, record)
        is_wanted = is_laid_out and snapshot.usage.cards[gpu.address].plugin is None
        if offered and (is_wanted or offered != nova_offer.NOTHING):
            return _Lag(f"nova.conf offers {offered}", REGENERATE)
    if path := nova.stale_file():
        return _Lag(f"{path} has changed since nova-compute started", RESTART)
    if nova.predates(record.changed_at) and context.passed_through(gpu):
        return _Lag("nova-compute keeps the list of PCI devices that it had before", RESTART)
    if snapshot.placement is None:
        return None
    if snapshot.placement.error:
        return _Lag("Placement has not been seen to offer its new shape", "See `node-agent sync`.")
    stale = nova_offer.left_behind(context, gpu)
    if offered := nova_offer.in_placement(context, gpu, record, ignored=stale):
        return _Lag(
            f"Placement offers {offered}", RESTART if context.config_is_whole else REGENERATE
        )
    if stale:
        names = listed(one_line(provider.name) for provider in stale)
        remedy = "The service and `node-agent sync` empty a provider that has no allocation."
        return _Lag(f"Placement still has {names}", remedy, tuple(p.uuid for p in stale))
    return None
