"""Sends a kernel's parameters for each image of a batch to the device, as one table."""

import torch
from torch import Tensor


def upload_table(fields: bytearray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Return the 8-byte `fields` as an int64 tensor on `device`, copied on the current stream without waiting for it.

    If `out` is given, they are copied to its start.
    """
    table = torch.frombuffer(fields, dtype=torch.int64)
    if device.type == "cuda":
        table = torch.empty(len(table), dtype=torch.int64, pin_memory=True).copy_(table)
    if out is None:
        return table.to(device, non_blocking=True)
    return out[: len(table)].copy_(table, non_blocking=True)
