"""Usage, in one line for a person."""

from addenda.context._messages import Usage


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
