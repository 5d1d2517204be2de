"""Checkpoints for Lightning's `fit`. BalancedStrategy mixes this with Lightning's Callback."""

import signal
import warnings
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from gemmate.torch.checkpoints import Checkpoints, Folder, shapes_checksum

# They may be of any class, and the script has made the module already.
_LEFT_OUT = ("hyper_parameters", "datamodule_hyper_parameters")


def _monitored(trainer: Any) -> set[str]:
    return {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}


class _TrainerState:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        state = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        metrics = self._trainer.callback_metrics
        state["monitored"] = {
            name: metrics[name] for name in _monitored(self._trainer) & {*metrics}
        }
        return {name: value for name, value in state.items() if name not in _LEFT_OUT}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning has loaded the rest by now, in several stages."""
        self._trainer.callback_metrics.update(state.get("monitored", {}))


class FitCheckpoints:
    def __init__(self, trainer: Any, folder: Folder) -> None:
        """Before Lightning restores anything. The job's own checkpoints come before `ckpt_path`."""
        self._checkpoints = checkpoints = Checkpoints(folder, trainer=_TrainerState(trainer))
        checkpoints._saves_at_the_end = False  # an early stop would not show in it
        checkpoints._settings |= {
            "checksum of the model's shapes": shapes_checksum(trainer.lightning_module),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
        }
        self._stack = ExitStack()
        self._saved = checkpoints._open()
        self._stack.push(checkpoints)
        # At its end, Lightning puts back the handlers that it finds at its start.
        checkpoints._catch(signal.SIGUSR1, signal.SIGUSR2)
        others = [each for each in trainer.callbacks if not isinstance(each, FitCheckpoints)]
        trainer.callbacks = [*others, self]
        if self._saved:
            connector, states = trainer._checkpoint_connector, [self._saved.states["trainer"]]
            restore = connector._restore_modules_and_callbacks

            def restore_ours(*_: Any, **__: Any) -> None:
                with patch.object(
                    trainer.strategy, "load_checkpoint", lambda *_, **__: states.pop()
                ):
                    restore(str(checkpoints._path))

            name = "_restore_modules_and_callbacks"
            self._stack.enter_context(patch.object(connector, name, restore_ours))

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._checkpoints.steps = trainer.global_step
        self._checkpoints._begin(self._saved)
        loop, start_epoch = trainer.fit_loop, trainer.fit_loop.on_advance_start
        epochs = loop.epoch_progress.total
        if self._saved and epochs.ready == epochs.completed:
            # It is from between two epochs. With `max_steps`, Lightning would run an empty one.
            loop.on_iteration_done()
            loop.epoch_loop.on_iteration_done()
        # Each rank has its own running means, so a checkpoint cannot hold them.
        self._has_partial_means = bool(self._saved) and epochs.ready != epochs.completed
        self._saved = None

        def between_epochs() -> None:
            self._count_steps(trainer)
            start_epoch()

        # No hook comes after all of an epoch's work, and before the next is counted as begun.
        self._stack.enter_context(patch.object(loop, "on_advance_start", between_epochs))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """Not after an epoch's last batch, from where Lightning would skip the epoch's end."""
        if not trainer.is_last_batch:
            self._count_steps(trainer)

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        """The module's own hook comes after this one, and may log what a scheduler monitors."""
        connector = trainer._logger_connector

        def after_all_hooks() -> None:
            del connector.on_epoch_end
            connector.on_epoch_end()
            self._before_plateau_schedulers(trainer)

        connector.on_epoch_end = after_all_hooks

    def _before_plateau_schedulers(self, trainer: Any) -> None:
        # Or a plateau scheduler would miss the epoch in which the run went on.
        if _monitored(trainer) <= {*trainer.callback_metrics}:
            trainer.fit_loop.on_iteration_done()
        logged = trainer.fit_loop.epoch_loop._results.values() if self._has_partial_means else ()
        means = {
            each.meta.name + end for each in logged if each.meta.on_epoch for end in ("", "_epoch")
        }
        for name in _monitored(trainer) & means:
            text = f"this epoch's mean of {name} covers only the steps since the restart"
            warnings.warn(
                f"gemmate: {text}; let the scheduler monitor a validation metric", stacklevel=1
            )
        self._has_partial_means = False

    def _count_steps(self, trainer: Any) -> None:
        if trainer.global_step > self._checkpoints.steps:
            self._checkpoints.steps = trainer.global_step - 1
            self._checkpoints.step()

    def on_fit_end(self, trainer: Any, _: Any) -> None:
        self._checkpoints.steps = trainer.global_step
        self._stack.close()

    def on_exception(self, _trainer: Any, _module: Any, error: BaseException) -> None:
        self._stack.__exit__(type(error), error, error.__traceback__)
