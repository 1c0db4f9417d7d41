"""A loaded model, and its one forward pass, which stops as soon as it has given what was asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evaluators.engine.head import Head
from manifests.errors import BadInputError

Batching = Literal["prefix tree", "padded batches", "one row at a time"]
OWN_KERNELS = "torch's own kernels"


class _Done(BaseException):
    """Leaves a forward pass early. It is no `Exception`, so that no model's own handler takes it."""


@dataclass(eq=False)
class Model:
    """It starts on the plainest path, and `probe.tune` moves it to each faster one that gives the same numbers."""

    module: Any  # a transformers model with any adapter in place, or whatever a loader built
    device: torch.device  # of its input; later layers may be on other GPUs
    autocast: torch.dtype | None
    batch_tokens: int
    head: Head = field(default_factory=Head)
    batching: Batching = "padded batches"
    kernels: str = OWN_KERNELS

    @property
    def head_module(self) -> nn.Module | None:
        """The module that the final states enter. A loader's model has none that is known."""
        return self.module.get_output_embeddings() if isinstance(self.module, PreTrainedModel) else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call the model and its head only inside this."""
        with torch.inference_mode(), torch.autocast(self.device.type, self.autocast, enabled=bool(self.autocast)):
            yield

    def own_logits(self, ids: Tensor, **inputs: Any) -> Tensor:
        """[batch, length, vocabulary], by the whole forward pass."""
        if isinstance(self.module, PreTrainedModel):
            # A mask of ones says that id 0 is no padding, and that positions which start again are no new sequence.
            defaults = (
                {"use_cache": False, "attention_mask": torch.ones_like(ids)} if not inputs.get("use_cache") else {}
            )
            output = self.module(input_ids=ids, **defaults | inputs)
        else:
            output = self.module(ids)
        logits: Tensor = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise BadInputError(
                f"For token ids of shape {list(ids.shape)} the model returned {found}",
                hint="It must return logits of shape [batch, length, vocabulary], or something with `.logits`.",
            )
        return logits

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        """[batch, length, width]: what `head` takes. `inputs` go to a transformers model as they are."""
        if self.head.layer is None or self.head_module is None:
            return self.own_logits(ids, **inputs)
        found = []

        def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            found.append(arguments[0])
            raise _Done

        with self.head_module.register_forward_pre_hook(stop), suppress(_Done):
            self.own_logits(ids, **inputs)
        # On several GPUs the head's weight may be elsewhere than the last block.
        return found.pop().to(next(self.head.layer.parameters()).device)

    def tap(
        self, ids: Tensor, modules: Sequence[nn.Module], read: Callable[[Tensor], Tensor], **inputs: Any
    ) -> list[Tensor]:
        """`read` of each module's output, called inside its hook. Nothing after the last of them runs."""
        found: dict[nn.Module, Tensor] = {}
        wanted = set(modules)

        def hook(module: nn.Module, arguments: object, output: Tensor | Sequence[Tensor]) -> None:
            found[module] = read(output if isinstance(output, Tensor) else output[0])
            if len(found) == len(wanted):
                raise _Done

        with ExitStack() as hooks, suppress(_Done):
            for module in wanted:
                hooks.enter_context(module.register_forward_hook(hook))
            self.own_logits(ids, **inputs)
            silent = [name for name, module in self.module.named_modules() if module in wanted - found.keys()]
            raise BadInputError(f"The model never calls {', '.join(silent)}", hint="Name a module that it runs.")
        return [found[module] for module in modules]
