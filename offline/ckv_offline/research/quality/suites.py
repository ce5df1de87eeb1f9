"""Every task that the benchmark covers."""

from ckv_offline.research.quality.cells import Suite
from ckv_offline.research.quality.click_cells import SUITE as CLICK
from ckv_offline.research.quality.next_item import SUITE as NEXT_ITEM
from ckv_offline.research.quality.repeats import SUITE as REPEATS
from ckv_offline.research.quality.shop import SUITE as SHOP

SUITES: tuple[Suite, ...] = (REPEATS, SHOP, NEXT_ITEM, CLICK)
