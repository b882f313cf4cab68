"""The learning rate schedule's place and settings."""

import contextlib
from collections.abc import Mapping
from typing import Any

import paddle

from trainer.state.attributes import Attributes, has_own_state_dict, load_into
from trainer.state.memory import detached


class SchedulerState:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._attributes = Attributes(scheduler, always=("last_epoch", "last_lr"), inner=True)

    def settings(self) -> dict[str, Any]:
        found = {"class": type(self._scheduler).__name__, **self._attributes.settings()}
        if isinstance(self._scheduler, paddle.optimizer.lr.LambdaDecay):
            # The shape of such a schedule hides in a function, which may know only the steps of the run.
            for step in (1, 3, 10, 100, 1000, 10_000, 100_000):
                with contextlib.suppress(LookupError, ArithmeticError, ValueError, TypeError):
                    found[f"factor at step {step}"] = f"{self._scheduler.lr_lambda(step):.12g}"
        return found

    def state_dict(self) -> dict[str, Any]:
        state = self._attributes.state_dict()
        if has_own_state_dict(self._scheduler):
            state["state_dict"] = detached(self._scheduler.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._attributes.load_state_dict({name: state[name] for name in state if name != "state_dict"})
        if "state_dict" in state:
            load_into(self._scheduler, state["state_dict"])

    def state_from_paddles(self, saved: Mapping[str, Any], most_steps: int) -> dict[str, Any]:
        """Our form of a scheduler's own `state_dict()`. That leaves things out, so the steps are taken again."""
        before = self.state_dict()
        try:
            self._attributes.load_state_dict({})
            if has_own_state_dict(self._scheduler) or not steps_by_itself(self._scheduler):
                load_into(self._scheduler, saved)
            else:
                for _ in range(min(most_steps, saved["last_epoch"] - self._scheduler.last_epoch)):
                    self._scheduler.step()
            return self.state_dict()
        finally:
            self.load_state_dict(before)

    def recompute_rate(self) -> None:
        """After an allowed change of settings, the saved rate is that of the old schedule."""
        if isinstance(self._scheduler, paddle.optimizer.lr.LRScheduler) and steps_by_itself(self._scheduler):
            self._scheduler.step(self._scheduler.last_epoch)


def steps_by_itself(scheduler: Any) -> bool:
    """`ReduceOnPlateau` needs a metric, so a callback has to step it."""
    return scheduler is not None and not isinstance(scheduler, paddle.optimizer.lr.ReduceOnPlateau)
