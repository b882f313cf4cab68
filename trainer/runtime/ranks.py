"""The processes of one run. This class is a run of one; `distributed` has the subclass for several."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from checkpoint.commit import Crew, Solo
from trainer.arguments import TrainingArguments
from trainer.logs import logger


class Votes(NamedTuple):
    """What ranks must agree on at a step boundary. The highest vote wins."""

    # 0, or 1 + a position in `stop.REASONS`.
    stop: int = 0
    save: bool = False
    writer_busy: bool = False


@dataclass
class Tally:
    """A step before its update: the mean loss over its labelled items, their number, and the votes."""

    loss: float
    items: int
    votes: Votes


class Ranks:
    rank = 0
    size = 1
    # Whether each rank holds only its part of the optimizer state.
    sharded = False

    def __init__(self) -> None:
        # For the writer's thread, which must never use the loop's collectives.
        self.writer_crew: Crew = Solo()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. It may hold whatever `checkpoint.tree` encodes."""
        return [value]

    def agree(self, votes: Votes) -> Votes:
        return votes

    def wrap_model(self, model: paddle.nn.Layer) -> paddle.nn.Layer:
        """What the forward pass calls. `model` may be wrapped already."""
        return model

    def wrap_optimizer(self, optimizer: Any) -> Any:
        return optimizer

    def local_gradients(self) -> contextlib.AbstractContextManager:
        """Within this, backward passes add to this rank's gradients and send nothing."""
        return contextlib.nullcontext()

    def reduce(self, tally: Tally, parameters: Sequence[paddle.Tensor]) -> Tally:
        """The whole step's tally. Gradients go from means over each rank's items to the mean over all of them."""
        return tally

    def share_of(self, sizes: Mapping[str, int]) -> set[str]:
        """Of the parameters whose optimizer slots this rank holds, with their bytes, those that it writes."""
        return set(sizes)


def join_ranks(args: TrainingArguments) -> Ranks:
    if args.world_size > 1:
        from trainer.runtime.distributed import DistributedRanks

        return DistributedRanks(args)
    if args.sharding:
        logger.info("sharding: %s has no effect on one rank.", args.sharding)
    return Ranks()
