"""Fits the category tree into hyperbolic space, so that it agrees with how the model sees the items.

After Alignment across Trees, which aligns two hierarchies in hyperbolic spaces. Here a category's nearest
points should be its parent, and the categories whose items have similar weights.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.taxonomy import Taxonomy, path_keys

_MOST_NODES, _DIMENSIONS, _STEPS = 1024, 16, 200
_SHARPNESS, _PARENT_SHARE = 10.0, 0.3


def fit_taxonomy(tags: Sequence[Sequence[str]], weights: Tensor) -> Taxonomy | None:
    """From each known item's tags and output weights. None if no tag is a path."""
    members: dict[int, set[int]] = defaultdict(set)
    parents: dict[int, int] = {}
    for item, own in enumerate(tags):
        for path in (path for path in map(path_keys, own) if len(path) > 1):
            parents |= zip(path[1:], path, strict=False)
            for key in path:
                members[key].add(item)
    if not (nodes := sorted(members, key=lambda key: -len(members[key]))[:_MOST_NODES]):
        return None
    means = F.normalize(
        torch.stack([weights[sorted(members[key])].mean(0) for key in nodes]) - weights.mean(0)
    )
    itself, keys = torch.eye(len(nodes), dtype=torch.bool), torch.tensor(nodes)
    alike = (_SHARPNESS * means @ means.T).masked_fill(itself, -torch.inf).softmax(1)
    wanted = alike.lerp(
        (torch.tensor([parents.get(key, -1) for key in nodes])[:, None] == keys).float(), _PARENT_SHARE
    )
    tangents = 0.01 * torch.randn(len(nodes), _DIMENSIONS, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam([tangents.requires_grad_()], lr=0.03)
    for _ in range(_STEPS):
        with torch.enable_grad():
            optimizer.zero_grad()
            F.cross_entropy(-distances(_in_ball(tangents)).masked_fill(itself, 1e4), wanted).backward()
        optimizer.step()
    return Taxonomy(keys.float(), _in_ball(tangents.detach()))


def distances(points: Tensor) -> Tensor:
    """Hyperbolic, between all pairs."""
    squares = points.square().sum(1)
    gaps = (squares[:, None] + squares - 2 * points @ points.T).clamp(min=1e-6)
    return torch.acosh(1 + 2 * gaps / torch.outer(1 - squares, 1 - squares))


def _in_ball(tangents: Tensor) -> Tensor:
    """The exponential map at the origin, stopping short of the edge."""
    return 0.999 * F.normalize(tangents) * tangents.norm(dim=1, keepdim=True).tanh()
