"""`demur cache`: show what the cache holds, or clear it."""

from collections import Counter

from demur.arguments import command
from demur.errors import InputError
from demur.model.cache import LIMIT_VARIABLE, Cache
from demur.options import CacheCommandOptions
from demur.studies.output import Result


@command(CacheCommandOptions)
def cache(options: CacheCommandOptions) -> Result:
    """Say where the cache is, what it holds and what its limit is."""
    store, summary = Cache(options.cache), []
    if options.clear and store.root.is_dir():
        if store.running_since() is not None:
            raise InputError(f"A run is using {store.root}. Wait for it to end, then clear the cache.")
        summary.append(f"Removed {sum(entry.size for entry in store.entries()) / 1e9:.2f} GB.")
        store.shrink_to(0)
    elif store.root.is_dir():
        store.shrink_to(store.limit)
    counts, sizes = Counter[str](), Counter[str]()
    for entry in store.entries():
        counts[entry.kind] += 1
        sizes[entry.kind] += entry.size
    summary.append(
        f"{store.root} holds {sizes.total() / 1e9:.2f} GB. Past {store.limit / 1e9:g} GB, what was used longest ago "
        f"is removed; {LIMIT_VARIABLE} sets that limit."
    )
    summary += [f"  {kind}: {counts[kind]:,}, in {size / 1e9:.2f} GB" for kind, size in sorted(sizes.items())]
    held = {kind: {"entries": counts[kind], "bytes": size} for kind, size in sizes.items()}
    return Result(store.root, summary, {"bytes": sizes.total(), "limit": store.limit, "kinds": held})
