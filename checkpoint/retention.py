"""Which checkpoints to keep: a pure function of their manifests."""

from collections.abc import Sequence
from dataclasses import dataclass

from checkpoint.manifest import Manifest


@dataclass(frozen=True)
class Retention:
    # None or 0 keeps all.
    keep_newest: int | None = None
    keep_every_steps: int | None = None

    def reasons(self, newest_first: Sequence[Manifest]) -> list[list[str]]:
        """For each checkpoint, why it is kept. One without a reason may be pruned."""
        # A fallback to an older checkpoint needs what was best at that time, so each of the newest has a say.
        newest = newest_first[: self.keep_newest or 1]
        best_steps = {manifest.best_step for manifest in newest}
        rollback_steps = {
            next((older.step for older in newest_first if older.step <= safe_step), None)
            for safe_step in {manifest.safe_step for manifest in newest}
            if safe_step is not None
        }

        def reasons_for(rank: int, step: int) -> list[str]:
            tests = {
                "newest": rank < len(newest),
                "best": step in best_steps,
                "milestone": bool(self.keep_every_steps and step and step % self.keep_every_steps == 0),
                "rollback": step in rollback_steps,
            }
            return [reason for reason, holds in tests.items() if holds] or ([] if self.keep_newest else ["no limit"])

        return [reasons_for(rank, manifest.step) for rank, manifest in enumerate(newest_first)]
