"""What a model can be trained to predict. Each module has a `TASK`, and is imported only when it is used."""

TASKS = {
    "next-item": "ckv_offline.tasks.next_item.task",
    "click": "ckv_offline.tasks.click.task",
}
"""A model's usual task is the first here that lists it."""
