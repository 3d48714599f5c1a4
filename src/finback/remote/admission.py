"""Decides whether a joining worker's layers fit those of the other nodes. It has no effects."""

from collections.abc import Sequence

from finback.core.placement import LayerRange
from finback.planner.layer_ranges import gaps, portion
from finback.remote.messages import Verdict

Ruling = tuple[Verdict, LayerRange | None]
"""A verdict, and the layers that an admitted worker gets if they are known already."""


def judge_newcomer(
    asked: LayerRange | None,
    own: LayerRange | None,
    taken: Sequence[LayerRange | None],
    *,
    workers: int | None,
    layers: int,
) -> Ruling:
    """Judge a worker that joins while the coordinator is gathering its first workers.

    `asked`, `own` and `taken` are the layers of this worker, the coordinator and the workers so
    far. None stands for layers that the planner is to choose.
    """
    if own is None:
        if asked:
            return _refused(
                f"The worker asks for layers {asked}, but the coordinator has no --layers and "
                "shares them out itself. Name the layers on both, or on neither."
            )
        return _wait("all of its workers") if len(taken) == workers else _admitted(None)
    layer_ranges = [own, *(layer_range for layer_range in taken if layer_range)]
    missing = gaps(layer_ranges, layers)
    if asked in layer_ranges or not (asked or missing):
        return _wait("a worker for these layers")
    if asked is None:
        asked = portion(missing, (workers or 0) - len(taken))
    for layer_range in layer_ranges:
        if asked.start < layer_range.stop and layer_range.start < asked.stop:
            holder = "the coordinator's" if layer_range is own else "another worker's"
            return _refused(f"The worker's layers {asked} overlap {holder}, {layer_range}.")
    missing = gaps([*layer_ranges, asked], layers)
    if not missing:
        return _admitted(asked)
    if len(taken) + 1 == workers:
        return _refused(
            f"The worker's layers {asked} leave a gap: no node has {spell(missing)}, and the "
            f"coordinator expects no more than {workers} worker{'s' if workers > 1 else ''}."
        )
    return _admitted(asked, f"There is still a gap: no node has layers {spell(missing)}.")


def judge_replacement(
    asked: LayerRange | None,
    loaded: LayerRange | None,
    layer_ranges: Sequence[LayerRange],
    vacant: Sequence[LayerRange],
) -> Ruling:
    """Judge a worker that joins once the workers' `layer_ranges` are settled.

    One that asks for no layers gets a vacant range, by preference the one that it has `loaded`.
    """
    if asked and asked not in layer_ranges:
        return _refused(
            f"The worker's layers {asked} would leave a gap or an overlap. The coordinator's "
            f"workers run {spell(layer_ranges)}."
        )
    if not vacant or (asked and asked not in vacant):
        return _wait("a worker for these layers")
    return _admitted(asked or (loaded if loaded in vacant else vacant[0]))


def judge_after_replan(
    asked: LayerRange | None,
    inherited: LayerRange | None,
    first_cut: Sequence[LayerRange],
    present: Sequence[LayerRange | None],
) -> Ruling:
    """Judge a worker that joins once the workers' layers are no longer those of `first_cut`.

    `present` is what each of the others asked for. `inherited` is a vacant range that this worker
    can take over. Without one it is admitted with no layers, and stands by for the next plan.
    """
    if asked and asked not in first_cut:
        return judge_replacement(asked, None, first_cut, ())
    if len(present) >= len(first_cut) or (asked and asked in present):
        return _wait("a worker for these layers")
    if inherited:
        return _admitted(inherited)
    return _admitted(None, "It stands by until the server is idle, and then gets layers.")


def spell(layer_ranges: Sequence[LayerRange]) -> str:
    return ", ".join(map(str, layer_ranges))


def _admitted(layer_range: LayerRange | None, remark: str = "") -> Ruling:
    return Verdict(decision="admitted", reason=remark), layer_range


def _wait(what: str) -> Ruling:
    """Tell a worker to try again, since the one in its place may have died unnoticed."""
    return Verdict(decision="wait", reason=f"The coordinator already has {what}."), None


def _refused(reason: str) -> Ruling:
    return Verdict(decision="refused", reason=reason), None
