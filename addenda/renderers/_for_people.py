"""Usage and whole prompts, as text for a person to read."""

from addenda.context._messages import Message, Prompt, Usage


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


def render_prompt(prompt: Prompt) -> str:
    """The whole prompt as text, for reading and for snapshots that diff well.

    A line before each message names its role.
    """
    parts = []
    if prompt.system.tool_description:
        parts.append(
            f"=== tool {prompt.system.tool_name}(code) ===\n{prompt.system.tool_description}"
        )
    parts.append(f"=== system ===\n{prompt.system.text}")
    return "\n\n".join([*parts, *map(render_message, prompt.messages)])


def render_message(message: Message) -> str:
    calls = [f"{call.name} {call.arguments}" for call in message.calls]
    images = [f"<{image}>" for image in message.images]
    return "\n".join(filter(None, [f"=== {message.role} ===", message.text, *images, *calls]))
