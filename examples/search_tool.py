"""A search tool: files ranked by how well they match some words, built on the confined `grep`."""

import collections
import math
import re

from addenda import tool


def setup(agent):
    @tool(ceilings={"limit": 10})
    async def search(query: str, limit: int = 10) -> list[dict]:
        """The workspace's files that best match these words, each with a matching line."""
        scores, lines = collections.Counter(), {}
        for word in dict.fromkeys(re.findall(r"\w+", query)):
            found = await agent.call_tool(
                "grep", {"pattern": word, "ignore_case": True}, tell=False
            )
            hits = collections.Counter(match["path"] for match in found["matches"])
            for path, count in hits.items():
                scores[path] += (1 + math.log(count)) / len(hits)  # a rare word says more
            lines |= {match["path"]: match for match in reversed(found["matches"])}
        return [lines[path] for path, _ in scores.most_common(limit)]

    agent.add_tools(search)
