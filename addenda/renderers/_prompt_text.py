"""A whole prompt as text for people: for reading, and for snapshots that diff well."""

from addenda.context._messages import TOOL_NAME, Prompt


def render_prompt(prompt: Prompt) -> str:
    parts = []
    if prompt.system.tool_description:
        parts.append(f"=== tool {TOOL_NAME}(code) ===\n{prompt.system.tool_description}")
    parts.append(f"=== system ===\n{prompt.system.text}")
    for message in prompt.messages:
        calls = [f"{call.name} {call.arguments}" for call in message.calls]
        parts.append("\n".join(filter(None, [f"=== {message.role} ===", message.text, *calls])))
    return "\n\n".join(parts)
