"""How checkpoints from two places relate: pure functions of their manifests."""

from collections.abc import Iterable

from checkpoint.manifest import Manifest


def run_of(manifest: Manifest) -> str | None:
    origin = manifest.info.get("origin")
    return str(origin["run"]) if isinstance(origin, dict) and "run" in origin else None


def is_newer(mirrored: Manifest, local: Manifest | None) -> bool:
    """Jobs on two disks number their commits apart, so one that is both further and later wins as well."""
    if local is None or mirrored.sequence > local.sequence:
        return True
    times = mirrored.info.get("time"), local.info.get("time")
    return (
        isinstance(times[0], float)
        and isinstance(times[1], float)
        and times[0] > times[1]
        and mirrored.step > local.step
    )


def continues(later: Manifest, earlier: Manifest) -> bool:
    """Whether `earlier` can lie on the way to `later`, by the rule of `Store.tidy`."""
    return run_of(later) == run_of(earlier) and earlier.sequence <= later.parent and earlier.step <= later.step


def line_of(newest_first: Iterable[Manifest]) -> list[Manifest]:
    """The newest, and those that lead to it."""
    line: list[Manifest] = []
    for manifest in newest_first:
        if not line or continues(line[-1], manifest):
            line.append(manifest)
    return line
