"""Why each of a run's checkpoints is kept, and pruning those without a reason."""

from collections.abc import Sequence
from dataclasses import dataclass

from checkpoint.errors import FolderBusy
from checkpoint.mirror.lineage import line_of
from checkpoint.retention import Retention
from checkpoint.tools import facts
from checkpoint.tools.errors import BadRequest, Vanished
from checkpoint.tools.runs import Run
from checkpoint.tools.source import Source

# A resume or a rollback may need these, so they must be sound before any other goes.
_RELIED_ON = {"newest", "best", "rollback"}


@dataclass(frozen=True)
class Verdict:
    where: str
    step: int
    bytes: int
    # None at all: it is pruned.
    kept_as: list[str]


def recorded_rule(run: Run, newest_first: Sequence[Source]) -> Retention:
    """The rule that the run itself followed at its last save."""
    options = facts.mapping(newest_first[0].manifest.info, "options") if newest_first else {}
    limit = facts.count(options, "mirror_total_limit") if run.is_mirror else None
    return Retention(
        facts.count(options, "save_total_limit") if limit is None else limit, facts.count(options, "keep_every_steps")
    )


def reasons_to_keep(newest_first: Sequence[Source], rule: Retention) -> dict[Source, list[str]]:
    """Commits that the newest does not continue are the Trainer's to set aside; they are never pruned."""
    line = line_of(each.manifest for each in newest_first)
    reasons = dict(zip(map(id, line), rule.reasons(line), strict=True))
    return {each: reasons.get(id(each.manifest), ["left behind"]) for each in newest_first}


def prune(run: Run, keep_newest: int | None, keep_every_steps: int | None, *, dry_run: bool) -> list[Verdict]:
    """What is not given comes from the run's own rule. Damaged checkpoints stay, and count for nothing."""
    committed = run.scan().committed
    own = recorded_rule(run, committed)
    rule = Retention(
        keep_newest or own.keep_newest, own.keep_every_steps if keep_every_steps is None else keep_every_steps
    )
    if committed and not rule.keep_newest:
        raise BadRequest(f"{run.where} has no save_total_limit of its own; say how many to keep with --keep N")
    reasons = _plan(committed, rule)
    doomed = [each for each in reversed(committed) if not reasons[each]]
    if doomed and not dry_run:
        # The plan came first: verifying takes long, and a job that starts meanwhile should not find the lock taken.
        with run.locked():
            if _identities(run.scan().committed) != _identities(committed):
                raise FolderBusy(f"{run.where} changed while it was being checked; nothing was deleted. Try again.")
            for each in doomed:
                run.delete(each)
    return [Verdict(each.where, each.step, each.manifest.size, reasons[each]) for each in reversed(committed)]


def _plan(committed: list[Source], rule: Retention) -> dict[Source, list[str]]:
    sound: dict[Source, bool] = {}
    while True:
        reasons = reasons_to_keep([each for each in committed if sound.get(each, True)], rule)
        unchecked = [each for each, why in reasons.items() if each not in sound and _RELIED_ON.intersection(why)]
        if not unchecked or all(reasons.values()):
            return {each: reasons.get(each, ["damaged"]) for each in committed}
        sound.update((each, _is_sound(each)) for each in unchecked)


def _is_sound(source: Source) -> bool:
    try:
        with source:
            return not source.damaged_files()
    except Vanished:
        # Only a live run does this, and then the check under the lock lets nothing be deleted.
        return True


def _identities(sources: list[Source]) -> list[tuple[str, int]]:
    return [(each.where, each.manifest.sequence) for each in sources]
