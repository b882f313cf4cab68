"""Small things that scripts import from `paddlenlp.trainer`. Importing this does not import Paddle."""

import enum


class _Choice(str, enum.Enum):
    """Equal to the plain strings that `TrainingArguments` holds."""

    def __str__(self) -> str:
        return self.value


class IntervalStrategy(_Choice):
    NO = "no"
    STEPS = "steps"
    EPOCH = "epoch"


class SchedulerType(_Choice):
    LINEAR = "linear"
    COSINE = "cosine"
    POLYNOMIAL = "polynomial"
    CONSTANT = "constant"
    CONSTANT_WITH_WARMUP = "constant_with_warmup"
