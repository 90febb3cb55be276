"""Report where the prefix cache held a prompt, or did not hold the context of --depth that it was given.

A row sums up the trials of one workload on one case. `runs_in_worker` is false for a server's row.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.finding import Code, Finding

# A server that caches only whole blocks reads up to this much of a context again.
_BLOCK_TOKENS = 32

PREFIX_CACHE_HIT = Code(
    "prefix-cache-hit",
    severity="warning",
    symptom="figures",
    cause="The prompt came from the cache, so TTFT does not include reading it. The severity is info "
    "instead of warning where `--prefix-cache` asked for that.",
    cure="Compare this TTFT only with other warm ones.",
)


def cache_hits(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report first turns whose prompt was cached. That is only info if --prefix-cache asked for it.

    A server's rows are left out unless that option was given.
    """
    warm = []
    for row in rows:
        is_first_turn = row["turn"] == 1 and not row.workload.interactive
        if _prompt_was_cached(row) and is_first_turn and (row.case.prefix_cache or row.runs_in_worker):
            warm.append(row)
    if not warm:
        return
    was_asked_for = all(row.case.prefix_cache for row in warm)
    code = PREFIX_CACHE_HIT.with_severity("info") if was_asked_for else PREFIX_CACHE_HIT
    yield code.about(
        warm,
        f"The prompt of {rows_in_words(warm)} came from the prefix cache, "
        "so TTFT does not include reading it.",
        f"{PREFIX_CACHE_HIT.remedy} Without --prefix-cache it is the cold figure.",
    )


def _prompt_was_cached(row: SpeedRow) -> bool:
    """Tell whether a trial found more in the cache than a context of --depth that was put there for it."""
    generations = [sample.generation for sample in row.samples]
    return any(generation.cache == "warm" and generation.cached_depth is None for generation in generations)


def uncached_context(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Report rows whose context of --depth was to be cached, but was read with the prompt."""
    at_depth = [row for row in rows if row["cached_depth"] is not None]
    uncached = [row for row in at_depth if row["depth"] - row["cached_depth"] > _BLOCK_TOKENS]
    if uncached:
        named = rows_in_words(uncached, lambda row: f"{row['cached_depth']:,} of {row['depth']:,} tokens")
        yield SETTING_CHANGED.about(
            uncached,
            f"The cache did not keep the whole context of {named}, so TTFT includes reading the rest.",
            "Turn the server's prefix cache on, and send it no other requests meanwhile.",
            key="depth",
        )
