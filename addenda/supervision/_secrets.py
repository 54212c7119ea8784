"""Finding keys in text, so that they are not stored or shown."""

import os
import re
from collections.abc import Mapping

REDACTED = "[redacted]"
_SHORTEST = 8  # shorter ones are stand-ins such as "none", and common in text
_WORDS = r"(?:key|token|secret|password|passwd|credentials?|authorization|cookie)"
_SECRET_NAME = re.compile(rf"{_WORDS}(?:$|[_.-])", re.IGNORECASE)
# As in `--api-key X`, `API_KEY=X` and `?token=X`.
_IN_COMMAND = re.compile(rf"""(?:{_WORDS}=|-{_WORDS}\s+)["']?([^\s"'&]+)""", re.IGNORECASE)
_SHAPES = re.compile(
    r"\b(?:sk|xai|glpat|xox[abp])-(?=[\w-]{0,200}\d)[\w-]{20,}"
    r"|\b(?:gh[pousr]|github_pat|gsk|hf)_(?=\w{0,200}\d)\w{30,}"
    r"|\bAKIA[A-Z0-9]{16}\b|\bAIza[\w-]{35}"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=://)[^\s/:@]{1,200}:[^\s/@]{1,500}(?=@)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    re.ASCII,
)


class Secrets:
    """Those of the environment and of an agent's options, and whatever has a key's shape."""

    def __init__(self, options: Mapping[str, str]) -> None:
        named = [*os.environ.items(), *options.items()]
        values = {value.strip() for name, value in named if _SECRET_NAME.search(name)}
        values.update(*map(_IN_COMMAND.findall, options.values()))
        known = (v for v in values if len(v) >= _SHORTEST and not os.path.exists(v))
        self._known = sorted(known, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        return _SHAPES.sub(REDACTED, text)
