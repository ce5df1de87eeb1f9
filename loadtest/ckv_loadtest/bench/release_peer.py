"""An earlier release's own step benchmark. It runs as a script in that environment, one request a line."""

import json
import sys
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import torch

from ckv_loadtest.bench.harness import collective
from ckv_loadtest.bench.residents import Residents
from ckv_models.config import ModelConfig


def main() -> None:
    shape, users, batch = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    residents = Residents(collective(ModelConfig(*shape)), users)
    draws = cycle(np.random.default_rng(0).integers(shape[0], size=(10_007, batch)))
    vars(residents)["_rng"] = SimpleNamespace(integers=lambda *_, size: next(draws))  # Ours draws ahead too.
    for line in sys.stdin:
        found = [residents.request(batch) for _ in range(int(line))]
        print(sum(len(ranking.items) for ranking in found[-1]), flush=True)


if __name__ == "__main__":
    main()
