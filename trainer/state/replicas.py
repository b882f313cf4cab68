"""Data-parallel replicas compare a hash of their weights before a checkpoint is committed."""

import collections
from collections.abc import Callable, Mapping

import paddle

from checkpoint.commit import on_all_ranks
from trainer.distributed.ranks import Ranks
from trainer.errors import ReplicasDiffer
from trainer.runtime.device import describe_environment
from trainer.state.capture import Capture
from trainer.state.digest import digest
from trainer.state.model import ModelState, is_parameter, is_volatile, split_tied
from trainer.state.modes import STATISTICS

_MOST_NAMED = 4


class ReplicaCheck:
    """Buffers are each rank's own, and unlike processors round in their own ways, so neither is compared."""

    def __init__(self, model: ModelState, capture: Capture, ranks: Ranks, is_wanted: bool) -> None:
        self._model, self._capture, self._ranks = model, capture, ranks
        place = ranks.topology
        parts = place.model_size * (place.shards if place.sharding == 3 else 1)
        self._part, self._is_on = place.rank % parts, is_wanted and place.size > parts
        # Each weight's hash over the updates since the last comparison.
        self._trails: dict[str, str] = {}
        # The frozen weights' hashes on this rank at the last comparison that passed, or else at the first update.
        self._last: dict[str, str] | None = None

    def before_update(self, parameters: Mapping[str, paddle.Tensor]) -> None:
        """Where an update sends one rank's weights to the others, it wipes out a difference but not its effects."""
        if self._is_on and self._last is None:
            self._last = {name: digest(each) for name, each in self._weights().items() if each.stop_gradient}
        if self._is_on and (self._ranks.sharded or self._ranks.may_drift):
            for name, each in parameters.items():
                # From a device, this would be a copy of the model in every step.
                if each.place.is_cpu_place() and not each.stop_gradient:
                    self._trails[name] = digest([self._trails.get(name), each])

    def forget(self) -> None:
        """The updates since the last comparison are being undone."""
        self._trails, self._last = {}, None

    def begin(self, step: int) -> Callable[[], None]:
        """Hold the weights as a snapshot does. The result compares them, on any thread, or raises `ReplicasDiffer`."""
        if not self._is_on:
            return lambda: None
        tensors = self._weights()
        hashes = self._capture.hash(tensors)
        frozen = {name: is_volatile(each) for name, each in tensors.items() if each.stop_gradient}
        trails, self._trails = self._trails, {}
        # A sharded weight has one owner, so it is the same on any processor.
        kind = digest([self._part, None if self._ranks.sharded else describe_environment()])
        return lambda: self._compare(step, kind, hashes, trails, frozen)

    def _weights(self) -> dict[str, paddle.Tensor]:
        tensors = split_tied(self._model.saved_tensors())[0]
        return {
            name: each
            for name, each in tensors.items()
            if is_parameter(each) and each._is_initialized() and name.rpartition(".")[2] not in STATISTICS
        }

    def _compare(
        self,
        step: int,
        kind: str,
        hashes: Callable[[], dict[str, str]],
        trails: dict[str, str],
        frozen: dict[str, bool],
    ) -> None:
        """`frozen` says of each frozen weight whether it is volatile."""
        now: dict[str, str] = {}

        def summarize() -> list[str]:
            now.update({name: each + trails.get(name, "") for name, each in hashes().items()})
            return [kind, digest(now)]

        summaries = on_all_ranks(self._ranks.writer_group, summarize)
        if len({*map(tuple, summaries)}) > len(dict(summaries)):
            last = self._last or {}
            self._judge(step, summaries, {name: [each, last.get(name), frozen.get(name)] for name, each in now.items()})
        self._last = {name: now[name] for name in frozen}

    def _judge(self, step: int, summaries: list[list[str]], own: dict[str, list]) -> None:
        found: dict[tuple[str, str], dict[int, list]] = collections.defaultdict(dict)
        for rank, report in enumerate(self._ranks.writer_group.gather(own)):
            for name, facts in report.items():
                found[name, summaries[rank][0]][rank] = facts
        sides = {key: each for key in sorted(found) if len(each := _sides(found[key])) > 1}
        if sides:
            raise _error(step, sides)


def _sides(reports: dict[int, list]) -> list[list[int]]:
    """The ranks that agree on one tensor, the most first."""
    sides = collections.defaultdict(list)
    for rank, (value, _, _) in reports.items():
        sides[value].append(rank)
    _, before, volatile = zip(*reports.values(), strict=True)
    if None not in volatile:
        # A frozen weight that the ranks move in their own ways, such as a codebook, is a buffer in all but name.
        moved = sum(value != last for value, last, _ in reports.values())
        is_moving = moved > 1 if all(volatile) else moved == len(sides) == len(reports)
        if is_moving or len(set(before)) == len(reports):
            return []
    return sorted(sides.values(), key=len, reverse=True)


def _error(step: int, sides: dict[tuple[str, str], list[list[int]]]) -> ReplicasDiffer:
    odd: set[int] = set()
    has_majorities = all(len(each[0]) > len(each[1]) for each in sides.values())
    for each in sides.values():
        odd.update(rank for side in each[has_majorities:] for rank in side)
    ranks, names = sorted(odd), list(dict.fromkeys(name for name, _ in sides))
    who = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ReplicasDiffer(
        f"At step {step} the weights of {who} differ from {'the other replicas' if has_majorities else 'one another'}, "
        f"in {', '.join(names[:_MOST_NAMED])}{more}. That step was not saved.",
        step,
        ranks,
    )
