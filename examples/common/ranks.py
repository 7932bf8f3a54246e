"""The processes that torchrun starts. With one process, nothing here does anything."""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import vecprep


class Ranks:
    """This process's place among those that train one agent."""

    def __init__(self, device: str) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if device == "auto":
            enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            device = "cuda" if enough else "cpu"
        try:
            self.device = torch.device(f"cuda:{local_rank}" if device == "cuda" else device)
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA
            raise ValueError(f"cannot use --device {device}: {error}") from None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.count > 1:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def copy_weights_of_first(self, module: nn.Module) -> None:
        if self.count > 1:
            for parameter in module.parameters():
                weights = parameter.detach().contiguous()
                dist.broadcast(weights, 0)
                parameter.detach().copy_(weights)

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.count > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            joined = torch.cat([gradient.flatten() for gradient in gradients]) / self.count
            dist.all_reduce(joined)
            parts = joined.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))

    def merge_statistics(self, objects: dict[str, Any]) -> None:
        if self.count > 1 and objects:
            vecprep.sync(objects)

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()
