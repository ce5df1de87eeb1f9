"""RecTools' SASRec as a baseline. It runs as a script in RecTools' own environment, one request a line.

Each user's dataset, with its new event, is built before timing starts, which favours RecTools.
"""

import json
import os
import sys
import warnings
from itertools import cycle
from typing import Any

_USERS = 64


def main() -> None:
    shape, replies = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")
    import numpy as np
    import pandas as pd
    import torch
    from pytorch_lightning import Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    torch.set_num_threads(shape["threads"])
    rng, window, batch = np.random.default_rng(0), shape["window"], shape["batch"]

    def dataset(users: Any, items: Any) -> Any:
        times = pd.to_datetime(np.arange(len(items)), unit="s")
        return Dataset.construct(
            pd.DataFrame({"user_id": users, "item_id": items, "weight": 1, "datetime": times})
        )

    def trainer() -> Any:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return Trainer(max_steps=1, accelerator="cpu", enable_model_summary=False, **quiet)

    model = SASRecModel(
        n_blocks=shape["layers"],
        n_heads=shape["heads"],
        n_factors=shape["width"],
        session_max_len=window,
        batch_size=1,
        get_trainer_func=trainer,
        recommend_torch_device="cpu",
        recommend_batch_size=batch,
    )
    catalogue = np.arange(shape["items"])
    model.fit(dataset(catalogue * max(1, len(catalogue) // window + 1) // len(catalogue), catalogue))
    groups = [np.arange(first, first + batch) for first in range(0, max(_USERS, batch), batch)]
    turns = cycle(
        [
            (users, dataset(users.repeat(window + 1), rng.choice(catalogue, batch * (window + 1))))
            for users in groups
        ]
    )
    for _ in sys.stdin:
        found = model.recommend(*next(turns), k=shape["k"], filter_viewed=True)
        print(len(found), file=replies, flush=True)


if __name__ == "__main__":
    main()
