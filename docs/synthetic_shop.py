"""Writes the tutorial's synthetic grocery shop: `python docs/synthetic_shop.py FOLDER`.

Customers come about once a week. They restock their staples, each at its own pace, follow a purchase with
the product that goes with it, and try others from two aisles that they like. On the last day a new
range arrives.
"""

import csv
import random
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

AISLES = ("bakery", "dairy", "drinks", "frozen", "fruit", "meat", "pasta", "sauces", "snacks", "veg")
BRANDS = ("acorn", "brook", "cedar", "delta")
PRODUCTS = [f"{aisle}-{number:02}" for aisle in AISLES for number in range(20)]
NEW_RANGE = [f"picnic-{number:02}" for number in range(4)]
OPENING, LAST_DAY, CLOSING = datetime(2025, 3, 3), datetime(2025, 5, 13), datetime(2025, 5, 14)
CUSTOMERS = 800


def visits(rng: random.Random) -> Iterator[tuple[datetime, list[str]]]:
    """One customer's."""
    aisles = tuple(rng.sample(AISLES, 2))
    liked = [product for product in PRODUCTS if product.startswith(aisles)]
    appeal = [1 / (1 + int(product[-2:])) for product in liked]
    staples = {product: rng.choice((0.2, 0.4, 0.8)) for product in rng.sample(PRODUCTS, 3)}
    time, tried = OPENING + timedelta(minutes=rng.randrange(7 * 1440)), []
    while time < CLOSING:
        basket = [product for product, chance in staples.items() if rng.random() < chance]
        basket += [PRODUCTS[PRODUCTS.index(product) - 25] for product in tried if rng.random() < 0.7]
        basket += (tried := rng.choices(liked, appeal, k=2))
        if time >= LAST_DAY:
            basket += rng.sample(NEW_RANGE, rng.randrange(3))
        yield time, list(dict.fromkeys(basket))
        time += timedelta(minutes=rng.randrange(3 * 1440, 11 * 1440))


def write(path: Path, header: str, rows: list[tuple[object, ...]]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])


def main(folder: Path) -> None:
    rng = random.Random(0)
    events = sorted(
        (time, customer, product)
        for customer in range(1, CUSTOMERS + 1)
        for time, basket in visits(rng)
        for product in basket
    )
    folder.mkdir(parents=True, exist_ok=True)
    header = "timestamp,customer_id,product_id"
    write(folder / "events.csv", header, [event for event in events if event[0] < LAST_DAY])
    write(folder / "tuesday.csv", header, [event for event in events if event[0] >= LAST_DAY])
    write(
        folder / "products.csv", "product_id,brand", [(p, rng.choice(BRANDS)) for p in PRODUCTS + NEW_RANGE]
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
