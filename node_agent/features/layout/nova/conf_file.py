"""Plans Nova's GPU options for this host, and checks them before they are written."""

import os
from collections.abc import Sequence
from pathlib import Path

from node_agent import files
from node_agent.agent.agent import Agent
from node_agent.features.layout.policy import nova_choice
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.host.nova import planned
from node_agent.model.errors import Refused
from node_agent.model.finding import Code
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import providers, traits, versions
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova import conf_text, matching, restarting
from node_agent.policy.nova.one_time_use import tag_whole_cards
from node_agent.policy.nova.plan import Plan
from node_agent.policy.nova.planner import PlanOptions, make_plan

_HEADER = "# The node agent writes this file from the host's layout. Any edit is lost.\n\n"
_MDEV_STOPS_NOVA = (Code.MDEV_DEFINITION_ORPHANED, Code.MDEV_NOT_RUNNING, Code.GUEST_MDEV_MISSING)


def plan_options(agent: Agent, snapshot: Snapshot, live_migration: bool | None) -> PlanOptions:
    settings = agent.settings
    return PlanOptions(
        root_name=settings.placement.root_provider
        or providers.libvirt_name(snapshot.host, settings.host),
        model_traits=dict(settings.discovery.model_traits),
        release=settings.nova.release,
        live_migration=live_migration,
    )


def checked_text(agent: Agent, snapshot: Snapshot, plan: Plan, path: str) -> str:
    """Return the plan as the file at this path, or raise if Nova could not run with it."""
    contents = agent.sources.nova_files()
    others = planned.without(contents, path).config
    plan.aliases_elsewhere = frozenset(alias.name for alias in (others.aliases if others else ()))
    text = conf_text.render(plan)
    if problems := restarting.problems(snapshot, planned.with_text(contents, path, text)):
        cause = f"{path} is not written, since nova-compute would fail with it"
        raise Refused("NovaWouldFail", cause, " ".join(problems))
    return text


def managed_text(agent: Agent, snapshot: Snapshot, plans: Sequence[CardPlan], path: str) -> str:
    """Return the text of the agent's own file, or raise if Nova must not be restarted with it."""
    if problem := why_not_manageable(agent, snapshot, path):
        raise problem
    for finding in snapshot.all_findings:
        if finding.code in _MDEV_STOPS_NOVA:
            cause = f"nova-compute would not start again. {finding.message}"
            raise Refused("NovaWouldFail", cause, finding.remedy)
    choice, _ = nova_choice.choose(plans, AuditContext(snapshot, builds=False))
    choice = {card: how for card, how in choice.items() if not snapshot.usage.cards[card].plugin}
    options = plan_options(agent, snapshot, live_migration=None)
    plan = make_plan(snapshot, choice, options)
    if _wants_one_time_use(snapshot):
        tag_whole_cards(plan, options, is_cleaning_on=True)
    plan.warnings.clear()  # They come and go with the guests, and would be taken for a change.
    return _HEADER + checked_text(agent, snapshot, plan, path)


def why_not_manageable(agent: Agent, snapshot: Snapshot, path: str) -> Refused | None:
    """Return what is wrong with the setup, whatever the layout is."""
    settings = agent.settings
    if not settings.nova.restart_command:
        return _unfit("[nova] managed_file is set without restart_command", "Set both, or neither.")
    if not (settings.placement.enabled and settings.placement_login):
        return _unfit("The host cannot be closed without Placement", "Set up [placement].")
    if not planned.is_read(agent.sources.nova_places(), path):
        remedy = "Name a .conf file in one of its folders, or correct [nova] config_files."
        return _unfit(f"{path} is not among the files that nova-compute reads", remedy)
    if obstacle := snapshot.host.nova.obstacle:
        is_own = obstacle.code is Code.NOVA_CONFIG_MISSING and path in obstacle.message
        if not is_own:
            return _unfit(obstacle.message, obstacle.remedy)
    if places := _naming_gpus(agent, snapshot, path):
        remedy = f"Remove those lines. Only {path} may name the GPUs."
        return _unfit(f"Another of Nova's files names the GPUs, at {listed(places)}", remedy)
    config = snapshot.host.nova.config
    if any(
        traits.is_partition_class(s.resource_class or "") for s in (config.specs if config else ())
    ):
        remedy = "Unset [nova] managed_file on this host."
        return _unfit(
            "Nova has fixed NVSwitch partitions, which a layout does not describe", remedy
        )
    return None


def why_not_writable(path: str) -> Refused | None:
    folder = os.path.dirname(os.path.realpath(path))
    if os.access(folder, os.W_OK):
        return None
    remedy = "Create it, and give the unit the drop-in nova.conf, or the pod the component nova."
    return _unfit(f"The agent may not write to {folder}", remedy)


def read(path: str) -> str | None:
    """Return the file's bytes as Latin-1, from which `write` restores any of them."""
    try:
        return Path(path).read_bytes().decode("latin-1")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unfit(f"Cannot read {path}: {error.strerror}", "Check its mode.") from None


def write(name: str, content: bytes | None) -> bool:
    """Replace the file, or remove it. Return whether that has changed anything."""
    path = Path(os.path.realpath(name))
    try:
        if content == (path.read_bytes() if path.exists() else None):
            return False
        if content is None:
            path.unlink()
        else:
            files.replace_keeping_owner(path, content)
    except OSError as error:
        raise _unfit(f"Cannot write {name}: {error.strerror}", "Check its folder.") from None
    return True


def _naming_gpus(agent: Agent, snapshot: Snapshot, path: str) -> list[str]:
    """Return the lines of the other files that would compete with the agent's own."""
    others = planned.without(agent.sources.nova_files(), path).config
    if others is None:
        return []
    gpus = {function.address for gpu in snapshot.host.gpus for function in gpu.functions}
    matches = matching.match(others.specs, snapshot.host.functions)
    places = [match.spec.place for match in matches if match.function.address in gpus]
    places += (section.place for section in others.mdev_sections)
    return list(dict.fromkeys(places))


def _wants_one_time_use(snapshot: Snapshot) -> bool:
    nova = snapshot.host.nova
    if nova.release and nova.release < versions.NOVA_ONE_TIME_USE:
        return False
    has_it = nova.config and any(spec.one_time_use for spec in nova.config.specs)
    return bool(has_it or (nova.release and snapshot.usage.cleaner))


def _unfit(cause: str, remedy: str) -> Refused:
    return Refused("NovaNotManageable", cause, remedy)
