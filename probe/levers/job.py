"""The moments at which a lever can act: when a job reads its settings, makes its Trainer, and makes an optimizer.

By the last two its model exists, has not been trained or compiled, and can be found from the optimizer's parameters.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...devices.patching import Original, wrap
from .keys import Key, Keys, Reader

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from ..hooks import Hooks

_OFF = (None, False, "no")
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")  # the modules that define them


class Use:
    """What one lever found, as the fields of a `LeverUse`."""

    def __init__(self, fields: dict[str, Any], origin: dict[str, str]) -> None:
        self.fields, self._origin = fields, origin
        self.left_alone("no_optimizer")

    @property
    def has_changed(self) -> bool:
        return self.fields.get("changed", False)

    @property
    def is_by_key(self) -> bool:
        """The job then makes the change itself."""
        return "keys" in self.fields

    def changed(self, how: str, **details: Any) -> None:
        self.fields.clear()
        self.fields.update(self._origin if details.get("trainer") else {}, changed=True, how=how, **details)

    def set_keys(self, keys: Keys, values: list[tuple[Key, Any]]) -> None:
        for key, value in values:
            key.section[key.name] = value
        self.changed("keys", keys={key.written: value for key, value in values})
        self.fields.update({"keys_in": keys.source} if keys.source else {"trainer": True})

    def switch_on(self, keys: Keys, **values: Any) -> None:
        """Sets the first of these that the job has, unless one is on. A Trainer's own wait until its model is known."""
        found = list(filter(None, map(keys.find, values)))
        if not found or keys.is_a_trainers(key := found[0]) or any(each.value not in _OFF for each in found):
            return
        if key.can_switch_to(values[key.name]):
            self.set_keys(keys, [(key, values[key.name])])

    def left_alone(self, why: str, **details: Any) -> None:
        if not self.has_changed:
            self.taken_back(why, **details)

    def taken_back(self, why: str, **details: Any) -> None:
        self.fields.clear()
        self.fields.update(changed=False, how=why, **details)


class Job:
    def __init__(self, hooks: Hooks) -> None:
        self.refuse, self.device, self.reader = hooks.refuse, hooks.settings.device, Reader()
        self.capped_bytes = hooks.settings.capped_bytes or hooks.settings.budget_bytes
        self.origin: dict[str, str] = {}  # of a Trainer's arguments, as `keys_in` and `section`. Empty for Python
        self.on_trainer: list[Callable[[Any, Any], None]] = []  # called with its model and its TrainingArguments
        self.on_trainers_optimizer: list[Callable[[Any], None]] = []  # with those arguments, if they will decide it
        self.on_optimizer: list[Callable[[Optimizer], None]] = []
        self.on_model: list[Callable[[nn.Module], None]] = []  # once for each that an optimizer trains
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        wrap("torch.optim:Optimizer.__init__")(self._initialize_then_tell)

    def _initialize_then_tell(self, initialize: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        for call in self.on_optimizer:
            call(optimizer)
        for model in self._new_models(optimizer) if self.on_model else ():
            for call in self.on_model:
                call(model)

    def _new_models(self, optimizer: Optimizer) -> list[nn.Module]:
        from torch import nn

        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        trained -= {id(each) for model in self._seen for each in model.parameters()}
        if not trained:
            return []
        # A module that is still being built, or whose building failed, may have no parameters to ask for.
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
        models = [each for each in modules if not is_wrapper(each) and trained & set(map(id, each.parameters()))]
        parts = {id(part) for model in models for part in model.modules() if part is not model}
        found = [model for model in models if id(model) not in parts and model not in self._seen]
        self._seen.update(found)
        return found


def class_of(module: nn.Module) -> type:
    """As the job wrote it. `fully_shard` gives a module a new class."""
    return next(each for each in type(module).__mro__ if not each.__module__.startswith(_WRAPPERS))


def is_wrapper(module: nn.Module) -> bool:
    """Whether DDP, FSDP or the compiler made it, to hold one of the job's."""
    from torch import nn

    return class_of(module) is nn.Module and type(module) is not nn.Module


def path_in(model: nn.Module, part: nn.Module) -> str:
    """The names that lead to it, as they were before anything was wrapped."""
    names, module = [], model
    path = next(name for name, each in model.named_modules() if each is part)
    for name in filter(None, path.split(".")):
        names += [] if is_wrapper(module) else [name]
        module = module.get_submodule(name)
    return ".".join(names)


def reached_by(path: str) -> str:
    return "model" + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in filter(None, path.split(".")))
