"""A whole prompt as text for people: for reading, and for snapshots that diff well."""

from addenda.context._api import Message, Prompt


def render_prompt(prompt: Prompt) -> str:
    """All of it, with a line before each message that names its role."""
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
