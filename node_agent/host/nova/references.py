"""Follows $name and ${section.name} in Nova's values, as oslo.config does."""

import re
from collections.abc import Callable

# oslo.config knows only the options that Nova has registered, and fails on any other name.
_IN_DEFAULT = """
allow_resize_to_same_host arq_binding_timeout block_device_allocate_retries
block_device_allocate_retries_interval cell_worker_thread_pool_size cert compute_driver
compute_monitors concurrency_backend config_drive_format config_source console_host control_exchange
cpu_allocation_ratio daemon debug default_access_ip_network_name default_availability_zone
default_ephemeral_format default_green_pool_size default_log_levels default_schedule_zone
default_thread_pool_size disk_allocation_ratio enable_new_services flat_injected force_config_drive
force_raw_images graceful_shutdown_timeout heal_instance_info_cache_interval host
initial_cpu_allocation_ratio initial_disk_allocation_ratio initial_ram_allocation_ratio
injected_network_template instance_build_timeout instance_delete_interval instance_format
instance_name_template instance_usage_audit instance_usage_audit_period instance_uuid_format
instances_path internal_service_availability_zone key live_migration_retry_count log_color
log_config_append log_date_format log_dir log_file log_options log_rotate_interval
log_rotate_interval_type log_rotation_type logging_context_format_string logging_debug_format_suffix
logging_default_format_string logging_exception_prefix logging_user_identity_format long_rpc_timeout
manager_shutdown_timeout max_concurrent_builds max_concurrent_live_migrations
max_concurrent_snapshots max_local_block_devices max_logfile_count max_logfile_size_mb
maximum_instance_delete_attempts migrate_max_retries mkisofs_cmd my_block_storage_ip my_ip
my_shared_fs_storage_ip network_allocate_retries non_inheritable_image_properties
osapi_compute_unique_server_name_scope password_length periodic_enable periodic_fuzzy_delay
pointer_model preallocate_images publish_errors pybasedir ram_allocation_ratio rate_limit_burst
rate_limit_except_level rate_limit_interval reboot_timeout reclaim_instance_interval record
reimage_timeout_per_gb report_interval rescue_timeout reserved_host_cpus reserved_host_disk_mb
reserved_host_memory_mb reserved_huge_pages resize_confirm_window resize_fs_using_block_device
resume_guests_state_on_host_boot rootwrap_config rpc_response_timeout
running_deleted_instance_action running_deleted_instance_poll_interval
running_deleted_instance_timeout scheduler_instance_sync_interval service_down_time
servicegroup_driver shell_completion shelved_offload_time shelved_poll_interval shutdown_timeout
source_is_ipv6 ssl_only stale_share_access_reconcile_interval state_path sync_power_state_interval
sync_power_state_pool_size syslog_log_facility tempdir thread_pool_statistic_period timeout_nbd
transport_url update_resources_interval use_cow_images use_journal use_json use_rootwrap_daemon
use_stderr use_syslog vcpu_pin_set vif_plugging_is_fatal vif_plugging_timeout virt_mkfs
volume_usage_poll_interval web
"""
_IN_MDEV_SECTION = ("device_addresses", "mdev_class", "max_instances")
_REGISTERED = {
    "DEFAULT": _IN_DEFAULT.split(),
    "pci": ["alias", "device_spec", "report_in_placement"],
    "devices": ["enabled_mdev_types"],
}
_REFERENCE = re.compile(r"\$(?:(\$)|([_a-z][._a-z0-9]*)|\{([_a-z][._a-z0-9]*)\})", re.I | re.A)
_DEEPEST = 8
_LONGEST = 1 << 20

Lookup = Callable[[str, str], str | None]
"""Returns the value that the files give to a section's key."""


class BadReferenceError(ValueError):
    """Nova fails on the reference. The message never quotes it, since it may be in a password."""


class UnknownValueError(ValueError):
    """The reference may work, but the files do not tell its value."""


def expand(value: str, section: str, look_up: Lookup, depth: int = 0) -> str:
    if depth > _DEEPEST:
        raise BadReferenceError("refers to options that refer to each other")
    expanded: dict[str, str] = {}
    length = 0

    def replacement(found: re.Match[str]) -> str:
        nonlocal length
        if found[1]:
            return "$"
        if (name := found[2] or found[3]) not in expanded:
            home, key = _home(name, section)
            if (raw := look_up(home, key)) is None:
                raise UnknownValueError("refers to an option that the files do not set")
            expanded[name] = expand(raw, home, look_up, depth + 1)
        if (length := length + len(expanded[name])) > _LONGEST:
            raise UnknownValueError("refers to options that add up to more than 1 MiB")
        return expanded[name]

    return _REFERENCE.sub(replacement, value.replace("\\$", "$$"))


def _home(name: str, section: str) -> tuple[str, str]:
    """Return the section and key that a name means: its own section's, or else DEFAULT's."""
    group, dot, key = name.partition(".")
    for home, option in [(group, key)] if dot else [(section, name), ("DEFAULT", name)]:
        known = _IN_MDEV_SECTION if home.startswith("mdev_") else _REGISTERED.get(home)
        if option in known if known else dot:
            return home, option
    raise BadReferenceError("has a $ before a name that is none of Nova's options")
