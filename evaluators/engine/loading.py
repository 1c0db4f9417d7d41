"""The models that this process holds. A base is loaded once, and adapters are swapped on it.

Models are known by their digests, since the folders that they are read from do not last. Only one cell's models are
held at a time, so memory does not grow with a fleet.
"""

import gc
from collections.abc import Sequence
from copy import deepcopy

from torch import nn
from transformers import PreTrainedModel

from artifactstore.plugin import ModelFiles
from evaluators.engine.adapters import Attached
from evaluators.engine.checkpoint import context_of, explained, load_pretrained, load_with, no_hub_kernels
from evaluators.engine.cpu_kernels import OWN_KERNELS, store_by_output
from evaluators.engine.devices import sizes_for, tune_process
from evaluators.engine.model import Model, weight_dtype
from evaluators.engine.params import Dtype
from evaluators.engine.probe import choose_paths
from manifests.errors import ArtstoreError
from manifests.spec import Weights

_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")


class _Base:
    """One copy of a checkpoint in memory, with at most one adapter on it."""

    def __init__(self, files: ModelFiles, dtype: Dtype, device: str) -> None:
        self._key = (files.weights.checkpoint, files.weights.loader, dtype, device)
        self._precision: Dtype = "float32" if (dtype, device) == ("tf32", "cpu") else dtype
        if files.weights.loader:
            self._module = load_with(files.weights.loader, files.checkpoint, weight_dtype(dtype), device)
        else:
            self._module = load_pretrained(files.checkpoint, weight_dtype(dtype), device)
        if device == "cuda" and not all(parameter.is_cuda for parameter in self._module.parameters()):
            raise ArtstoreError("The model does not fit on this worker's GPUs", hint="Raise `limits.gpus`.")
        _own_activations(self._module)
        self._context = context_of(self._module, files.checkpoint)
        self._adapter: Attached | None = None
        self._model: Model | None = None

    def can_become(self, weights: Weights, dtype: Dtype, device: str) -> bool:
        if self._key != (weights.checkpoint, weights.loader, dtype, device):
            return False
        return self._is(weights) or self._adapter is None or self._adapter.leaves_base_intact

    def _is(self, weights: Weights) -> bool:
        return self._model is not None and self._model.identity == weights

    def become(self, files: ModelFiles) -> Model:
        folder, scale = files.adapter, files.weights.scale
        if self._model and self._is(files.weights):
            return self._model
        if self._model and self._adapter and folder and self._adapter.can_hold(folder, scale):
            self._adapter.fill(folder, scale)  # the layers are the same, and so are the paths that they can take
        else:
            self._model = self._rebuilt(files)
        self._model.identity = files.weights
        return self._model

    def _rebuilt(self, files: ModelFiles) -> Model:
        if self._model:
            self._model.installer.use(OWN_KERNELS)
        if self._adapter:
            self._adapter.detach()
        self._adapter = Attached(self._module, files.adapter, files.weights.scale) if files.adapter else None
        device = next(self._module.parameters()).device
        model = Model(self._module, device, self._precision, sizes_for(device).batch_tokens, self._context)
        store_by_output(self._module, device, model.compute_dtype)
        with explained("The model's forward pass failed", "Check that it runs on token ids of shape [batch, length]."):
            choose_paths(model, self._vocabulary())
        return model

    def _vocabulary(self) -> int:
        """Ids below this are safe to probe with. In a loader's model, any embedding might be the tokens'."""
        if isinstance(self._module, PreTrainedModel):
            return int(self._module.config.get_text_config().vocab_size)
        sizes = [module.num_embeddings for module in self._module.modules() if isinstance(module, nn.Embedding)]
        return min(sizes, default=2)


def _own_activations(model: nn.Module) -> None:
    """Some families keep one activation for every layer of every model, so a kernel or a tap would reach them all."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if type(child).__module__ in _ACTIVATION_MODULES and child and not child.state_dict():
                parent._modules[name] = deepcopy(child)


_held: list[_Base] = []


def load_models(models: Sequence[ModelFiles], dtype: Dtype, device: str) -> list[Model]:
    """A cell's models, ready to run. They must not be used after the next call, which may swap their adapters."""
    dtypes = [files.weights.dtype or dtype for files in models]
    tune_process(device, tf32=set(dtypes) == {"tf32"})
    # Until every step has worked the cache is empty, so a half-attached adapter is never met again.
    kept = {
        slot: base
        for slot, (base, files) in enumerate(zip(_held, models, strict=False))
        if base.can_become(files.weights, dtypes[slot], device)
    }
    dropped = len(_held) > len(kept)
    _held.clear()
    if dropped:
        gc.collect()  # a model is full of cycles, and its memory is needed now
    with no_hub_kernels():
        bases = [kept.get(slot) or _Base(files, dtypes[slot], device) for slot, files in enumerate(models)]
        loaded = [base.become(files) for base, files in zip(bases, models, strict=True)]
    _held.extend(bases)
    return loaded
