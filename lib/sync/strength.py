"""How much an adapter changes a model, estimated from its files with no torch."""

import json
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from .receiver import CONFIG, WEIGHTS

SAMPLE = 64  # values of each matrix


def strength(folder: str) -> float:
    """The size of what its layers add to inputs of size 1, as a root of summed squares.

    It is 0 for an untrained adapter, and for files that cannot be read here.
    """
    if not all(Path(folder, name).is_file() for name in (CONFIG, WEIGHTS)):  # a pipe would block
        return 0.0
    try:
        config = json.loads(Path(folder, CONFIG).read_text())
        with Path(folder, WEIGHTS).open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, 1 << 27)))
            total = 0.0
            for name in filter(lambda name: ".lora_A." in name, header):
                a, b = header[name], header[name.replace(".lora_A.", ".lora_B.")]
                squares = _mean_square(file, 8 + length, a) * _mean_square(file, 8 + length, b)
                total += squares * math.prod(a["shape"])
        return config["lora_alpha"] / config["r"] * math.sqrt(total)
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, struct.error):
        return 0.0


def _mean_square(file: BinaryIO, data_start: int, tensor: dict[str, Any]) -> float:
    code = {"F32": "f", "F16": "e", "BF16": "H"}[tensor["dtype"]]
    count = min(SAMPLE, math.prod(tensor["shape"]))
    file.seek(data_start + tensor["data_offsets"][0])
    values = struct.unpack(f"<{count}{code}", file.read(count * struct.calcsize(code)))
    if code == "H":  # a bfloat16 is the upper half of a float32
        values = struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *(v << 16 for v in values)))
    return sum(value * value for value in values) / count
