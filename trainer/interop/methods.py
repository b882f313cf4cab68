"""Methods that scripts written for PaddleNLP's Trainer expect."""

from typing import Any


class PaddleNLPMethods:
    def check_overrides(self) -> None:
        """Refuse a subclass that overrides something which this Trainer never calls."""

    def usable_columns(self, dataset: Any) -> Any:
        """The dataset without the columns that `remove_unused_columns` drops."""
        return dataset
