"""Calls back when a file in a folder has been written, replaced or removed."""

import functools
import logging
import time
from collections.abc import Callable

from inotify_simple import INotify, flags

from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

_CHANGES = flags.CLOSE_WRITE | flags.MOVED_TO | flags.MOVED_FROM | flags.DELETE | flags.MOVE_SELF
_ABSENT_SECONDS = 1.0


def follow(
    folder: str,
    matters: Callable[[str], bool],
    on_change: Callable[[], None],
    sockets: bool = False,
) -> None:
    """Call `on_change` whenever a file changes and `matters(name)` is true.

    The watch lasts as long as the process, even if the folder is created later or recreated.
    With `sockets`, creating a file counts too, since a socket is never written.
    """
    try:
        events = INotify()
    except OSError as error:
        LOG.warning(
            "Cannot watch %s (%s), so changes there are seen only at the next resync. Raise "
            "fs.inotify.max_user_instances.",
            folder,
            error.strerror,
        )
        return

    def watch() -> int | None:
        try:
            return int(events.add_watch(folder, _CHANGES | (flags.CREATE if sockets else 0)))
        except OSError:
            return None

    def run(handle: int | None) -> None:
        while True:
            if handle is None:
                time.sleep(_ABSENT_SECONDS)
                changed = (handle := watch()) is not None
            else:
                found = events.read()
                # An event without a name is about the folder itself, or says that some were lost.
                changed = any(not event.name or matters(event.name) for event in found)
                if not all(event.name for event in found):
                    handle = watch()
            if changed:
                on_change()

    spawn("folder", functools.partial(run, watch()))
