"""One look for every figure. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import io
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#777777")
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = COLOURS


def use_style() -> None:
    mpl.rc("axes", prop_cycle=cycler(color=COLOURS), titlelocation="left", titlesize=11)
    mpl.rc("axes.spines", top=False, right=False)
    mpl.rc("figure", dpi=100, figsize=(7.5, 3.3))
    mpl.rcParams.update({"figure.constrained_layout.use": True, "font.size": 10, "legend.frameon": False})


def save(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.png").write_bytes(as_png(figure))


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return image.getvalue()
