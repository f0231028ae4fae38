"""Adapters whose weights are one number, and a mount that shows them late."""

import json
import struct
import time

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write_adapter(folder, effect=1.0, rank=1, size=512, strength=0.0):
    """`effect` stands for the weights: it shifts every log-probability. `strength` is what its matrices claim."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    tensors = {"effect": {"dtype": "F64", "shape": [size // 8], "data_offsets": [0, size]}}
    data = struct.pack("<d", effect) * (size // 8)
    for name, value in {"a.lora_A.weight": 1, "a.lora_B.weight": strength}.items() if strength else ():
        tensors[name] = {"dtype": "F32", "shape": [1, 1], "data_offsets": [len(data), len(data) + 4]}
        data += struct.pack("<f", value)
    header = json.dumps(tensors).encode()
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(header)) + header + data)
    return str(folder)


def read_effect(weights):
    """A real adapter counts as 1. A file that is cut short fails in safetensors' words."""
    data_start = 8 + int.from_bytes(weights[:8], "little")
    if len(weights) < data_start:
        raise ValueError("Error while deserializing header: header too small")
    tensors = json.loads(weights[8:data_start])
    tensors.pop("__metadata__", None)
    if len(weights) < data_start + max(tensor["data_offsets"][1] for tensor in tensors.values()):
        raise ValueError("Error while deserializing header: incomplete metadata, file not fully covered")
    return struct.unpack_from("<d", weights, data_start)[0] if "effect" in tensors else 1.0


def read_folder(folder):
    return {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS) if (folder / name).is_file()}


class LateMount:
    """One replica's view of a shared folder. A file shows `lag_s` after it was written, and the old one until then.

    Finding nothing is remembered for `miss_s`. The weights show cut in half for their first `partial_s`.
    A file's date is not in simulated time, so `from_first_look` counts its age from when it was first asked for.
    """

    def __init__(self, shared, lag_s, miss_s=1.0, partial_s=0.0, from_first_look=False):
        self.shared, self.lag_s, self.miss_s, self.partial_s = shared, lag_s, miss_s, partial_s
        self._shown, self._missed_at = {}, {}
        self._from_first_look, self._first_looks = from_first_look, {}

    def read_folder(self, folder):
        if not folder.is_relative_to(self.shared):
            return read_folder(folder)
        now = time.monotonic()
        if now < self._missed_at.get(folder, 0) + self.miss_s:
            return {}
        shown = self._shown.setdefault(folder, {})
        for name, content in read_folder(folder).items():
            age = self._age(folder / name, content) - self.lag_s
            if age >= 0:
                is_cut = name == WEIGHTS and age < self.partial_s
                shown[name] = content[: len(content) // 2] if is_cut else content
        if not shown:
            self._missed_at[folder] = now
        return shown

    def _age(self, file, content):
        if self._from_first_look:
            return time.monotonic() - self._first_looks.setdefault((file, content), time.monotonic())
        return time.time() - file.stat().st_mtime
