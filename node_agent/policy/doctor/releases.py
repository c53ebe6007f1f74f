"""The rules for nova.conf that differ between Nova's releases, or bear on live migration."""

from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.nova import Alias
from node_agent.policy import versions
from node_agent.policy.doctor.context import AuditContext

_SET_VERSION = "If your release accepts it, say which that is in [nova] version."


def check(context: AuditContext) -> Iterator[Finding]:
    for alias in context.config.aliases:
        yield from _alias_without_ids(context, alias)
        if alias.live_migratable is not None and context.predates(versions.NOVA_VFIO_VARIANTS):
            message = f"{alias.place}: Nova refuses an alias with live_migratable before 2025.1."
            yield Finding(Code.ALIAS_INVALID, None, message, "Remove that key.")
    yield from _post_copy(context)
    yield from _ignored_tags(context)


def _ignored_tags(context: AuditContext) -> Iterator[Finding]:
    if not context.predates(max(versions.NOVA_VFIO_VARIANTS, versions.NOVA_ONE_TIME_USE)):
        return  # A host can have a thousand specs.
    for spec in context.config.specs:
        for tag, is_set, since in (
            ("managed", not spec.managed, versions.NOVA_VFIO_VARIANTS),
            ("live_migratable", spec.live_migratable, versions.NOVA_VFIO_VARIANTS),
            ("one_time_use", spec.one_time_use, versions.NOVA_ONE_TIME_USE),
        ):
            if is_set and context.predates(since):
                message = f"{spec.place}: Nova ignores the tag {tag} before {since[0]}.{since[1]}."
                remedy = "Upgrade Nova, or remove the tag."
                yield Finding(Code.NOVA_OPTION_IGNORED, None, message, remedy)


def _alias_without_ids(context: AuditContext, alias: Alias) -> Iterator[Finding]:
    """Nova began to refuse such an alias in an update of 2025.1."""
    by_class = alias.resource_class and context.config.pci_in_placement
    if (alias.vendor and alias.product) or by_class or context.predates(versions.NOVA_ALIAS_CHECKS):
        return
    start = (
        f"{alias.place}: this alias has neither a vendor_id and a product_id, nor a resource_class "
        "with [filter_scheduler] pci_in_placement on this host"
    )
    remedy = "Add both ids."
    if alias.resource_class:
        remedy = "Set [filter_scheduler] pci_in_placement = true here too, or add both ids."
    if (release := context.host.nova.release) and release > versions.NOVA_ALIAS_CHECKS:
        message = f"{start}, so nova-compute will not start."
        yield Finding(Code.ALIAS_INVALID, None, message, remedy)
    else:
        message = f"{start}. Nova accepts that up to 31.0, and later releases do not start."
        yield Finding(Code.NOVA_RELEASE_MATTERS, None, message, f"{remedy} {_SET_VERSION}")


def _post_copy(context: AuditContext) -> Iterator[Finding]:
    """QEMU refuses to migrate a VFIO device once post-copy is allowed, even if it never begins."""
    config = context.config
    has_mdevs = config.mdev_sections and not context.predates((2024, 1))
    if config.post_copy and (has_mdevs or any(spec.live_migratable for spec in config.specs)):
        message = (
            f"{config.post_copy}: live_migration_permit_post_copy is on, so no guest with a GPU "
            "can leave this host live."
        )
        yield Finding(Code.POST_COPY_PERMITTED, None, message, "Set it to false.")
