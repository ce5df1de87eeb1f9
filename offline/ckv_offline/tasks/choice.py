"""Which task a bundle has, or a command asks for."""

from importlib import import_module
from pathlib import Path
from typing import Any

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.tasks import TASKS
from ckv_offline.training.settings import Settings, read_config
from ckv_offline.training.task import Task


def task_named(name: str) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"task must be {' or '.join(TASKS)}, not {name!r}")
    task: Task = import_module(TASKS[name]).TASK
    return task


def task_of(bundle: Bundle) -> Task:
    return task_named(bundle.training.get("task", bundle.config.task))


def choose_task(config: Path | None, parent: Bundle | None, **flags: Any) -> tuple[Task, Settings]:
    """The flags decide, then the config file, then the bundle to start from, and then the kind of model."""
    chosen = read_config(config) | {name: value for name, value in flags.items() if value is not None}
    usual = next((t for t in map(task_named, TASKS) if chosen.get("model") in t.models), None)
    inherited = task_of(parent) if parent else None
    task = task_named(chosen["task"]) if "task" in chosen else inherited or usual or task_named(Settings.task)
    if inherited and inherited is not task:
        raise InputError(f"the bundle to start from predicts {inherited.predicts}, not {task.predicts}")
    if usual and chosen["model"] not in task.models:
        raise InputError(
            f"{chosen['model']} predicts {usual.predicts}; "
            f"for the task {task.name}, model must be one of {', '.join(task.models)}"
        )
    return task, task.settings.load(config, parent, **flags | {"task": task.name})
