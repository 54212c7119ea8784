"""Usage, in one line for a person."""

from addenda.context._api import Usage


def render_usage(usage: Usage) -> str:
    """Tokens and cost in one line."""

    def tokens(count: int | None) -> str:
        return "unknown" if count is None else f"{count:,}"

    cached = f"{tokens(usage.cache_read)} cached"
    if usage.cache_write:
        cached += f", {usage.cache_write:,} written"
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    if usage.saved:
        cost += f", caching {'saved' if usage.saved > 0 else 'added'} ${abs(usage.saved):.4f}"
    return f"{tokens(usage.input)} in ({cached}), {tokens(usage.output)} out, {cost}"


def render_bytes(size: float) -> str:
    """Such as "312 bytes", "9.1 kB" or "240 MB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.1f} {unit}" if size < 9.95 and unit != "bytes" else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
