"""How providers word the refusal of a prompt that is too long."""

import re

OVERFLOW = re.compile(
    r"prompt (is )?too long|exceeds the context window|context_length_exceeded|request_too_large"
    r"|maximum context length|input token count.{0,80}exceeds the maximum|exceed_context_size",
    re.IGNORECASE,
)
