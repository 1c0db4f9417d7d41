"""Provenance from a `transformers` Trainer: what it saves is stored with where it came from. Nothing is approved."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from artifactstore.api import InMemory, Store
from artifactstore.checkpoints.files import select_model
from artifactstore.in_memory import each_source, in_memory
from artifactstore.models.lineage import training_slice
from artifactstore.models.standard import find_checkpoint
from artifactstore.privacy import has_path
from artifactstore.slices.measure import steps_per_epoch
from artifactstore.store.artifacts import Artifact
from artifactstore.store.names import require_name
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.errors import ArtstoreError, BadInputError

_log = logging.getLogger(__name__)


class StoreCheckpoints(TrainerCallback):  # type: ignore[misc]
    """Stores each checkpoint or adapter that the Trainer saves as the next version of `name`, without optimizer state.

    `trained_on` and `base` are sources as a recipe writes them, and become each version's parents. `trained_on` may
    also be rows in memory, such as the Trainer's own `Dataset`. `recipe` is prepared after each save. With
    `max_epochs`, a run that would pass over its data more often is refused before it starts.
    """

    def __init__(
        self,
        name: str,
        *,
        trained_on: str | Sequence[str] | InMemory,
        base: str | None = None,
        recipe: Path | str | None = None,
        max_epochs: float | None = None,
        store: Store | None = None,
    ) -> None:
        require_name(name)
        if recipe is not None and not Path(recipe).is_file():
            raise BadInputError(f"There is no recipe at {recipe}", hint="`artstore init` writes one.")
        self._name = name
        self._trained_on = each_source(trained_on)
        self._base = base
        self._recipe = recipe
        self._max_epochs = max_epochs
        self._given_store = store
        self._parents: list[Artifact] = []
        self.saved: list[Artifact] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        # The loader's length counts packed and split rows as training will meet them, and every process knows it.
        sized = has_length(train_dataloader)
        if sized:
            self._require_supply(state.max_steps, len(train_dataloader), 1, args.gradient_accumulation_steps)
        if not state.is_world_process_zero:
            return
        self._store = self._given_store or Store()
        self._volume = Volume(self._store.root)
        with in_memory(self._volume) as memory:
            sources = [memory.rows(each, "`trained_on`") for each in self._trained_on]
            slices = [self._store.resolve(training_slice(self._volume, source, Path())) for source in sources]
        if not sized:
            rows = sum(each.facts["rows"] for each in slices)
            batch = args.train_batch_size * args.world_size
            self._require_supply(state.max_steps, rows, batch, args.gradient_accumulation_steps)
        self._parents = [*self._starting_points(args, state), *slices]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_save  # so that the loss on record is that of this step

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        folder, facts = _checkpoint_folder(args, state), self._facts(args, state)
        self.saved.append(
            self._store.add(folder, name=self._name, parents=self._parents, facts=facts, select=select_model)
        )
        if self._recipe is not None:
            try:
                self._store.prepare(Path(self._recipe))
            except ArtstoreError as error:
                # The checkpoint is safe, and a mistake in a recipe is no reason to lose the rest of a training run.
                _log.warning("Step %d is stored, but no spec is: %s. %s", state.global_step, error.message, error.hint)

    def _facts(self, args: Any, state: Any) -> dict[str, Any]:
        """The loss is the Trainer's mean since it last logged. Some versions of it name a run after its folder."""
        is_named = args.run_name and args.run_name != args.output_dir and not has_path(args.run_name)
        facts = {"step": state.global_step, "run": args.run_name if is_named else self._name}
        losses = [
            line["loss"] for line in state.log_history if line.get("step") == state.global_step and "loss" in line
        ]
        return facts | ({"training_loss": losses[-1]} if losses and math.isfinite(losses[-1]) else {})

    def _starting_points(self, args: Any, state: Any) -> list[Artifact]:
        """The base, and the checkpoint that a resumed run goes on from, which may have met other data."""
        found = [find_checkpoint(self._volume, self._base, Path(), as_base=True)] if self._base else []
        if state.global_step and (resumed := _checkpoint_folder(args, state)).is_dir():
            found.append(self._store.add(resumed, select=select_model))
        return found

    def _require_supply(self, steps: int, sequences: int, batch: int, accumulate: int) -> None:
        if self._max_epochs is None:
            return
        supplied = int(self._max_epochs * steps_per_epoch(sequences, batch, accumulate))
        if steps > supplied:
            raise BadInputError(
                f"The run asks for {count(steps, 'step')}, and the training data supplies {supplied:,} "
                f"within max_epochs = {self._max_epochs:g}",
                hint="Lower max_steps or the batch size, add data, or raise max_epochs.",
            )


def _checkpoint_folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
