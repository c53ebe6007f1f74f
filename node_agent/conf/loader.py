"""Loads the configuration, and refuses a wrong one before anything acts on it."""

import contextlib
import difflib
import locale
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from oslo_config import cfg
from oslo_log import log

from node_agent import files
from node_agent.conf import default, ini, opts, placement
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

LOG = logging.getLogger(__name__)

DEFAULT_FILE = "/etc/node-agent/node-agent.conf"
DEFAULT_FOLDER = "/etc/node-agent/node-agent.conf.d"
_SEE_SAMPLE = "node-agent.conf.sample describes every option."
# These log each failed request, and the agent reports an outage once.
_QUIET = ("keystoneauth", "kubernetes", "openstack", "oslo_service", "urllib3")


@dataclass(frozen=True, slots=True)
class Sources:
    """What the command line says. It wins over the files."""

    files: Sequence[str] = ()
    folders: Sequence[str] = ()
    sysroot: str | None = None
    debug: bool = False
    log_file: str | None = None
    publishes: bool = False


def load(sources: Sources) -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts()
    opts.register_opts(conf)
    log.register_options(conf)
    texts, assignments = [], []
    for path in _paths(sources):
        with _reading(path):
            texts.append(files.read_text(path))
            assignments += ini.parse(path, texts[-1])
    with contextlib.ExitStack() as stack:
        paths = [stack.enter_context(_as_file(text)) for text in texts]
        conf([], project="node-agent", default_config_files=paths, default_config_dirs=[])
    _override(conf, sources)
    _check_values(conf, assignments)
    if sources.publishes and conf.placement.enabled:
        add_placement_client(conf, assignments)
    _check_names(conf, assignments, sources.publishes)
    levels = [*log.get_default_log_levels(), *(f"{name}=CRITICAL" for name in _QUIET)]
    conf.set_default("default_log_levels", levels)
    conf.set_default("use_stderr", not (conf.log_file or conf.log_dir or conf.use_journal))
    return conf


def add_placement_client(conf: cfg.ConfigOpts, assignments: Sequence[ini.Assignment] = ()) -> None:
    placement.register_client_opts(conf)
    _check_values(conf, assignments)


def reload_mutable(conf: cfg.ConfigOpts, sources: Sources) -> None:
    """Take over the mutable options. A configuration that is wrong changes nothing."""
    fresh = load(sources)
    mutable = {
        (group, option.dest)
        for group, options in opts.GROUPS.items()
        for option in options
        if option.mutable
    } | {(default.GROUP, "debug")}
    before = dict(_values(conf))
    for (group, name), value in _values(fresh):
        if name.startswith("config_") or before.get((group, name)) == value:
            continue
        if (group, name) in mutable:
            conf.set_override(name, value, None if group == default.GROUP else group)
            LOG.info("[%s] %s has changed", group, name)
        else:
            LOG.warning("[%s] %s has changed, but takes effect only at a restart", group, name)


def _paths(sources: Sources) -> Iterator[str]:
    if not (sources.files or sources.folders):
        usual = [Path(DEFAULT_FILE), *sorted(Path(DEFAULT_FOLDER).glob("*.conf"))]
        # They hold a password, and anyone may list the GPUs.
        wanted = os.F_OK if sources.publishes else os.R_OK
        yield from (str(path) for path in usual if os.access(path, wanted))
    yield from map(os.path.expanduser, sources.files)
    for folder in sources.folders:
        with _reading(folder):
            yield from ini.files_in(folder)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot read the configuration {path}: {error.strerror}"
        raise BadInput("BadConfiguration", cause, "Check the path and its permissions.") from None
    except ini.IniError as error:
        remedy = "Write [section] and name = value lines, with no indent."
        raise BadInput("BadConfiguration", str(error), remedy) from None


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[str]:
    """oslo.config takes only paths, and reads neither a byte-order mark nor UTF-16."""
    with _nameless_file() as file:
        file.write(text.encode(locale.getencoding(), errors="replace"))
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _nameless_file() -> IO[bytes]:
    """In memory, where a read-only system is no obstacle. Portable builds of Python lack that."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("configuration"), "wb")
    return tempfile.TemporaryFile()


def _override(conf: cfg.ConfigOpts, sources: Sources) -> None:
    if sources.sysroot is not None:
        conf.set_override("sysroot", sources.sysroot.replace("$", "$$"), "discovery")
    if sources.log_file:
        conf.set_override("log_file", sources.log_file.replace("$", "$$"))
    if sources.debug:
        conf.set_override("debug", True)


def _sections(conf: cfg.ConfigOpts) -> dict[str, tuple[Mapping[str, object], list[str]]]:
    """Each section's values and option names. No value is read yet, since one may be wrong."""
    groups = {*opts.GROUPS} - {default.GROUP}
    if "auth_section" in conf.placement and conf.placement.auth_section:
        groups.add(conf.placement.auth_section)
    sections = {group: (conf[group], list(conf[group])) for group in sorted(groups)}
    return {default.GROUP: (conf, [name for name in conf if name not in groups]), **sections}


def _values(conf: cfg.ConfigOpts) -> Iterator[tuple[tuple[str, str], object]]:
    for group, (values, names) in _sections(conf).items():
        yield from (((group, name), values[name]) for name in names)


def _check_values(conf: cfg.ConfigOpts, assignments: Sequence[ini.Assignment]) -> None:
    written = {(each.section, each.key): each for each in assignments}
    for group, (values, names) in _sections(conf).items():
        for name in names:
            try:
                values[name]
            except (cfg.Error, ValueError, RecursionError) as error:
                source = written.get((group, name))
                place = f"{source.place}: " if source else ""
                if isinstance(error, cfg.NoSuchOptError | cfg.TemplateSubstitutionError):
                    # Its own words would quote part of a password.
                    problem, remedy = "a $ starts another option's name", "Write $$ for a $."
                else:
                    problem, remedy = one_line(str(error).split("is not valid: ")[-1]), _SEE_SAMPLE
                cause = f"{place}[{group}] {name} is wrong: {problem}"
                raise BadInput("BadConfiguration", cause, remedy) from None


def _check_names(conf: cfg.ConfigOpts, assignments: list[ini.Assignment], warn: bool) -> None:
    """A slip of the pen is an error. Any other unknown name may belong to another release."""
    sections = _sections(conf)
    own = {group: [option.dest for option in options] for group, options in opts.GROUPS.items()}
    for each in assignments:
        if each.section in sections and each.key in sections[each.section][1]:
            continue
        group = _closest(each.section, list(own))
        name = _closest(each.key, own[group]) if group else None
        if name:
            cause = f"{each.place}: [{one_line(each.section)}] {one_line(each.key)} is no option"
            raise BadInput("BadConfiguration", cause, f"Did you mean [{group}] {name}?")
        if warn and (each.section != placement.GROUP or conf.placement.enabled):
            LOG.warning("%s sets an option that this agent does not know", each.place)


def _closest(word: str, words: list[str]) -> str | None:
    by_case = {each.lower(): each for each in words}
    found = difflib.get_close_matches(word.lower(), by_case, n=1, cutoff=0.85)
    return by_case[found[0]] if found else None
