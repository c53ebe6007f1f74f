"""How the record of a task changes, from its fence to its release or its recovery."""

from collections.abc import Iterable
from dataclasses import replace

from node_agent.model.history import Card
from node_agent.model.task import Impact, Purpose, TaskEvent, TaskRecord, TaskStage
from node_agent.model.text import one_line

_REASON_LIMIT = 1000


def with_task(card: Card, source: str, task: TaskRecord | None) -> Card:
    tasks = {name: other for name, other in card.tasks.items() if name != source}
    return replace(card, tasks=tasks if task is None else {**tasks, source: task})


def new_record(purpose: Purpose, stage: TaskStage, boot: str | None, now: float) -> TaskRecord:
    own_boot = None if purpose.outlasts_reboot else boot
    return TaskRecord(purpose.name, purpose.impact, stage, purpose.fence_reason, now, own_boot)


def fenced(card: Card, purpose: Purpose, boot: str | None, now: float) -> Card:
    """Return the card with a new task. An unfinished one stays, so that it is not forgotten."""
    earlier = card.tasks.get(purpose.fence_source)
    if earlier and earlier.has_touched_card:
        return card
    return with_task(card, purpose.fence_source, new_record(purpose, TaskStage.FENCED, boot, now))


def left_half_changed(task: TaskRecord, reason: str, stage: TaskStage) -> TaskRecord | None:
    """Return the record that stays. A decommission has its own record for the whole host."""
    if task.impact is Impact.RETIRE:
        return None
    return replace(task, stage=stage, reason=one_line(reason, _REASON_LIMIT))


def released(task: TaskRecord) -> TaskRecord | None:
    """Return the record that stays until Placement has heard that the fence is lifted."""
    if task.impact is Impact.RETIRE:
        return None
    return replace(task, stage=TaskStage.RELEASING, notes={})


def is_releasing(card: Card) -> bool:
    return any(task.stage is TaskStage.RELEASING for task in card.tasks.values())


def without_released(card: Card) -> Card:
    """Return the card once Placement has heard of its lifted fences."""
    left = {
        name: task for name, task in card.tasks.items() if task.stage is not TaskStage.RELEASING
    }
    return replace(card, tasks=left)


def after_crash(card: Card, boot: str | None) -> Card:
    """Return the card with its records as they stand once it is known that no task is running."""
    for source, task in card.tasks.items():
        if task.stage is TaskStage.FENCED or task.is_ended_by_reboot(boot):
            card = with_task(card, source, released(task))
        elif task.stage is TaskStage.CHANGING:
            reason = f"Its {task.name} was cut short"
            card = with_task(card, source, left_half_changed(task, reason, TaskStage.INTERRUPTED))
    return card


def cut_short(tasks: Iterable[TaskRecord]) -> list[TaskEvent]:
    """Return an event for each of these tasks that had begun. None of them may be running."""
    begun = (task for task in tasks if task.stage is TaskStage.CHANGING)
    return [TaskEvent(task.name, f"Its {task.name} was cut short.") for task in begun]


def needs_recovery(task: TaskRecord, boot: str | None) -> bool:
    """Whether the recovery has anything to do for this task, once it is not running."""
    return task.stage is not TaskStage.FAILED or task.is_ended_by_reboot(boot)
