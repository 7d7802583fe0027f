"""Puts an adapted model back as it was, wherever the work on it stopped."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.checkpoint.staging import uninterrupted
from dynquant_hf.format.manifest import manifest_of


class Undo:
    """Notes every module's class, attributes, children, hooks and parameters. Values are copied only by `keep`.

    Call `restore` from an `except` clause: a context manager's exit could itself be interrupted after a success.
    """

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        configs = [each.config for each in modules if hasattr(vars(each).get("config"), "get_text_config")]
        configs += [config.get_text_config() for config in configs]
        owners = {id(each): each for each in (*modules, *configs, *filter(None, map(manifest_of, configs)))}.values()
        tables = [table for owner in owners for table in (vars(owner), *vars(owner).values())]
        self.classes = [(module, type(module)) for module in modules]
        self.tables = [(table, table.copy()) for table in tables if type(table) in (dict, OrderedDict, list, set)]
        self.trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        self.uses = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
        self.values: dict[int, tuple[Tensor, Tensor, torch.device]] = {}
        self.grad_enabled = torch.is_grad_enabled()

    @torch.inference_mode(False)
    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Copy to the CPU the values of tensors that are about to be written to."""
        for tensor in tensors:
            if id(tensor) not in self.values:
                self.values[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True), tensor.device

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        """Free the accelerator's memory of parameters that their only layer is about to drop."""
        for tensor in tensors:
            if not tensor.is_cpu and self.uses[id(tensor)] == 1:
                self.keep([tensor])
                tensor.data = self.values[id(tensor)][1]

    def restore(self) -> None:
        uninterrupted(self._restore)

    def _restore(self) -> None:
        torch.set_grad_enabled(self.grad_enabled)
        for module, its_class in self.classes:
            if type(module) is not its_class:
                module.__class__ = its_class
        for table, entries in self.tables:
            _refill(table, entries)
        for tensor, values, device in self.values.values():
            tensor.data = values.to(device)
        for parameter, trainable in self.trainable:
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)


def _refill(table: Any, entries: Any) -> None:
    table.clear()
    (table.extend if isinstance(table, list) else table.update)(entries)
