"""Makes up the orders of notebook 13, and writes the three CSV files here."""

import csv
import itertools
import random
from pathlib import Path

GOODS = [
    "mugs",
    "pens",
    "hats",
    "cakes",
    "books",
    "lamps",
    "socks",
    "towels",
    "plates",
    "candles",
    "shirts",
    "pizzas",
]
HELD_OUT_GOODS = [
    "kites",
    "bowls",
    "scarves",
    "melons",
    "rugs",
    "clocks",
    "ropes",
    "spoons",
]
PURCHASES = [
    "{count} {goods} at {price} euros each.",
    "I want {count} {goods}, {price} euros apiece.",
    "The {goods} cost {price} euros, and I need {count}.",
    "Send {count} {goods} for {price} euros each.",
    "At {price} euros each, I will take {count} {goods}.",
]
# Each key says what its remarks do to the bill. The last kind does nothing.
REMARKS = {
    "+{}": [
        "Delivery is {} euros.",
        "Add a tip of {} euros.",
        "Wrap them for {} euros.",
        "Postage is {} euros extra.",
        "There is a fee of {} euros.",
        "Tax comes to {} euros.",
    ],
    "-{}": [
        "I have a voucher for {} euros.",
        "Take {} euros off.",
        "My discount is {} euros.",
        "Deduct {} euros.",
        "My coupon is worth {} euros.",
        "You promised a refund of {} euros.",
    ],
    "": [
        "I live at number {}.",
        "Come at {} pm.",
        "They are for my {} kids.",
        "I am in room {}.",
        "I need them in {} days.",
        "My son is turning {}.",
    ],
}


def wordings(held_out: bool) -> list[tuple[str, str, str]]:
    """Training pairs each remark with four purchases. The fifth is held out."""
    remarks = [(remark, effect) for effect, some in REMARKS.items() for remark in some]
    pairs = itertools.product(enumerate(PURCHASES), enumerate(remarks))
    return [
        (purchase, remark, effect)
        for (row, purchase), (column, (remark, effect)) in pairs
        if (column % len(PURCHASES) == row) == held_out
    ]


def orders(
    how_many: int, held_out: bool, chance: random.Random
) -> list[dict[str, str | int]]:
    made: dict[str, dict[str, str | int]] = {}
    choices = wordings(held_out)
    while len(made) < how_many:
        purchase, remark, effect = chance.choice(choices)
        count, price, number = chance.sample(range(2, 10), 3)
        goods = chance.choice(HELD_OUT_GOODS if held_out else GOODS)
        bought = purchase.format(count=count, price=price, goods=goods)
        prompt = f"{bought} {remark.format(number)}"
        total = count * price + int(effect.format(number) or 0)
        if total > 0:
            formula = f"{count}*{price}{effect.format(number)}"
            made[prompt] = {
                "prompt": prompt,
                "total": total,
                "formula": formula,
                "remark": remark,
            }
    return list(made.values())


def write(name: str, rows: list[dict[str, str | int]], columns: list[str]) -> None:
    with Path(__file__).with_name(name).open("w", newline="") as file:
        writer = csv.DictWriter(
            file, columns, extrasaction="ignore", lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    chance = random.Random(0)
    training = orders(600, False, chance)
    # A few examples never show everything. These show 12 remarks, twice each.
    shown = [remark for some in REMARKS.values() for remark in some[:4]]
    pairs = [
        [order for order in training if order["remark"] == remark][:2]
        for remark in shown
    ]
    examples = [order for order in training if any(order in pair for pair in pairs)]
    write("examples.csv", examples, ["prompt", "formula"])
    write("orders.csv", training, ["prompt", "total"])
    write("held_out.csv", orders(200, True, chance), ["prompt", "total"])
