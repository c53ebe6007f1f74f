"""Loads the configuration, and rejects an invalid one before anything acts on it."""

import contextlib
import dataclasses
import difflib
import locale
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from oslo_config import cfg
from oslo_log import _options as log_options

from node_agent import __version__, files
from node_agent.conf import credentials, ini, log_filter, mistakes, placement_login
from node_agent.conf.group import Group
from node_agent.conf.placement_login import PlacementLogin
from node_agent.conf.settings import CORE_GROUPS, Settings
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

LOG = logging.getLogger(__name__)

DEFAULT_FILE = "/etc/node-agent/node-agent.conf"
DEFAULT_FOLDER = "/etc/node-agent/node-agent.conf.d"
_DEFAULT = "DEFAULT"
MAX_BYTES = 256 << 10
_QUIET = (*log_filter.HTTP_LIBRARIES, "oslo_service")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where the configuration comes from. The command line overrides the files."""

    files: Sequence[str] = ()
    folders: Sequence[str] = ()
    sysroot: str | None = None
    debug: bool = False
    log_file: str | None = None
    publishes: bool = False
    """Whether the command writes to the control plane, and so needs credentials."""
    groups: Sequence[type[Group]] = ()
    """The features' option groups."""


class Configuration:
    """The loaded options, from which Settings are made."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._options = options_by_section(origin.groups)
        self._conf = conf = cfg.ConfigOpts()
        for section, options in self._options.items():
            conf.register_opts(options, group=None if section == _DEFAULT else section)
        _register_log_options(conf, may_log=origin.publishes)
        texts, self._assignments = [], list[ini.Assignment]()
        for path in _paths(origin):
            with _reading(path):
                texts.append(files.read_text(path, MAX_BYTES))
                self._assignments += ini.parse(path, texts[-1])
        with contextlib.ExitStack() as stack:
            paths = [stack.enter_context(_as_file(text)) for text in texts]
            conf([], project="node-agent", default_config_files=paths, default_config_dirs=[])
        _override(conf, origin)
        self._values = self._read_values()
        if origin.publishes and conf.placement.enabled:
            placement_login.register_client_opts(conf)
            self._values = self._read_values()
            placement_login.warn_of_unused(conf)
        self._check_names()

    @property
    def settings(self) -> Settings:
        def fill(group: type[Group]) -> Any:
            values = (self._values[group.section, each.name] for each in dataclasses.fields(group))
            return group(*(tuple(each) if isinstance(each, list) else each for each in values))

        return Settings(
            **{name: fill(group) for name, group in CORE_GROUPS.items()},
            features=tuple(map(fill, self._origin.groups)),
            debug=bool(self._values[_DEFAULT, "debug"]),
            placement_login=self._log_in if self._has_credentials() else None,
        )

    def reload(self) -> None:
        """Apply changes to the mutable options. An invalid configuration changes nothing."""
        mutable = {(_DEFAULT, "debug")}.union(
            (section, each.dest)
            for section, options in self._options.items()
            for each in options
            if each.mutable
        )
        for key, value in Configuration(self._origin)._values.items():
            if key[1].startswith("config_") or self._values.get(key) == value:
                continue
            if key in mutable:
                self._values[key] = value
                LOG.info("[%s] %s has changed", *key)
            else:
                LOG.warning("[%s] %s has changed, but takes effect only at a restart", *key)

    def set_up_logging(self) -> None:
        """Configure logging from oslo.log's options. Only the service does this."""
        from oslo_log import log

        conf = self._conf
        levels = [*log.get_default_log_levels(), *(f"{name}=CRITICAL" for name in _QUIET)]
        conf.set_default("default_log_levels", levels)
        conf.set_default("use_stderr", not (conf.log_file or conf.log_dir or conf.use_journal))
        try:
            log.setup(conf, "node-agent", __version__, fix_eventlet=False)
        except (OSError, ValueError, log.LogConfigError) as error:
            remedy = "Check the log options in [DEFAULT]."
            raise BadInput("BadConfiguration", f"Cannot set up logging: {error}", remedy) from None
        log_filter.install()

    def _has_credentials(self) -> bool:
        """Whether [placement] has credentials. This avoids importing keystoneauth to find out."""
        names = placement_login.PLUGIN_OPTIONS
        written = {each.key for each in self._assignments if each.section == "placement"}
        given = any(n in written or f"OS_PLACEMENT__{n.upper()}" in os.environ for n in names)
        return given and bool(self._conf.placement.enabled)

    def _log_in(self) -> PlacementLogin:
        placement_login.register_client_opts(self._conf)
        self._read_values()
        return placement_login.log_in(self._conf)

    def _sections(self) -> dict[str, tuple[Mapping[str, object], list[str]]]:
        """Return each section's values and option names, without parsing any value yet."""
        conf, groups = self._conf, self._options.keys() - {_DEFAULT}
        if "auth_section" in conf.placement and conf.placement.auth_section:
            groups.add(conf.placement.auth_section)
        sections = {group: (conf[group], list(conf[group])) for group in sorted(groups)}
        return {_DEFAULT: (conf, [name for name in conf if name not in groups]), **sections}

    def _read_values(self) -> dict[tuple[str, str], object]:
        """Return every value by section and name. Raise BadInput for the first invalid one."""
        sections = self._sections()
        self._check_assignments({section: names for section, (_, names) in sections.items()})
        written = {(each.section, each.key): each for each in self._assignments}
        found = {}
        for section, (values, names) in sections.items():
            for name in names:
                try:
                    found[section, name] = value = values[name]
                    if value and credentials.is_address(name):
                        credentials.check_address(str(value))
                    elif value and name.endswith("token"):
                        credentials.check_token(str(value))
                except (cfg.Error, ValueError, RecursionError) as error:
                    assignment = written.get((section, name))
                    raise mistakes.invalid(section, name, assignment, error) from None
        return found

    def _check_assignments(self, names: Mapping[str, list[str]]) -> None:
        """Check the lines that set these options. Those of the login have older names too."""
        known = {section: set(each) for section, each in names.items()}
        for each in self._assignments:
            options = known.get(each.section, set())
            if (
                each.key.replace("-", "_") in options
                or each.key in placement_login.PLUGIN_OPTIONS
                or ("auth_type" in options and each.key in placement_login.OLDER_NAMES)
            ):
                mistakes.check(each)

    def _check_names(self) -> None:
        """Reject a misspelt option. Any other unknown option may belong to another release."""
        own = {name: [each.dest for each in options] for name, options in self._options.items()}
        sections = {each.section for each in self._assignments}
        groups = {section: _closest(section, list(own)) for section in sections}
        for each in self._assignments:
            if (each.section, each.key) in self._values:
                continue
            group = groups[each.section]
            if name := _closest(each.key, own[group]) if group else None:
                cause = f"{each.place}: unknown option {one_line(f'[{each.section}] {each.key}')}"
                raise BadInput("BadConfiguration", cause, f"Did you mean [{group}] {name}?")
            is_read = each.section != "placement" or self._conf.placement.enabled
            if self._origin.publishes and is_read:
                LOG.warning("%s sets an option that this agent does not know", each.place)


def options_by_section(groups: Iterable[type[Group]]) -> dict[str, list[cfg.Opt]]:
    """Return the core's options and those of these groups."""
    sections: dict[str, list[cfg.Opt]] = {}
    for group in (*CORE_GROUPS.values(), *groups):
        sections.setdefault(group.section, []).extend(group.options())
    return sections


def _register_log_options(conf: cfg.ConfigOpts, may_log: bool) -> None:
    """oslo.log itself is slow to import. Its entry point for sample files has the options."""
    if may_log:
        from oslo_log import log

        log.register_options(conf)
    else:
        for group, options in log_options.list_opts():
            conf.register_opts(options, group)


def sample_options(groups: Iterable[type[Group]]) -> list[tuple[str, list[cfg.Opt]]]:
    """Return what oslo-config-generator describes, with keystoneauth's options."""
    sections = options_by_section(groups)
    sections["placement"] += placement_login.sample_options()
    return list(sections.items())


def launcher_options() -> cfg.ConfigOpts:
    """Return empty options for oslo.service, which would exit if it failed to reload a file."""
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[])
    return conf


def _paths(origin: Origin) -> Iterator[str]:
    if not (origin.files or origin.folders):
        usual = [Path(DEFAULT_FILE), *sorted(Path(DEFAULT_FOLDER).glob("*.conf"))]
        # These may hold a password, so a command that only reads skips any that it cannot read.
        wanted = os.F_OK if origin.publishes else os.R_OK
        yield from (str(path) for path in usual if os.access(path, wanted))
    yield from map(os.path.expanduser, origin.files)
    for folder in origin.folders:
        with _reading(folder):
            yield from ini.files_in(folder)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except files.TooLargeError:
        cause = f"The configuration {path} is larger than {MAX_BYTES >> 10} KiB"
        raise BadInput("BadConfiguration", cause, "Check that it is the right file.") from None
    except OSError as error:
        cause = f"Cannot read the configuration {path}: {error.strerror}"
        raise BadInput("BadConfiguration", cause, "Check the path and its permissions.") from None
    except ini.IniError as error:
        remedy = "Write [section] and name = value lines, with no indent."
        raise BadInput("BadConfiguration", str(error), remedy) from None


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[str]:
    """Yield a path that holds `text`.

    oslo.config takes only paths, and can read neither a byte-order mark nor UTF-16.
    """
    with _nameless_file() as file:
        file.write(text.encode(locale.getencoding(), errors="replace"))
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _nameless_file() -> IO[bytes]:
    """Open an anonymous file.

    It is in memory, so that a full disk stops no fence. Portable Pythons lack memfd_create.
    """
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("configuration"), "wb")
    return tempfile.TemporaryFile(dir="/dev/shm")


def _override(conf: cfg.ConfigOpts, origin: Origin) -> None:
    if origin.sysroot is not None:
        conf.set_override("sysroot", origin.sysroot.replace("$", "$$"), "discovery")
    if origin.log_file:
        conf.set_override("log_file", origin.log_file.replace("$", "$$"))
    if origin.debug:
        conf.set_override("debug", True)


def _closest(word: str, words: list[str]) -> str | None:
    by_case = {each.lower(): each for each in words}
    found = difflib.get_close_matches(word.lower(), by_case, n=1, cutoff=0.85)
    return by_case[found[0]] if found else None
