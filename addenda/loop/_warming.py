"""`keep_warm`: renewing the cache while a cell runs or the user is being asked."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from addenda._util.log import ignoring
from addenda.errors import ModelError
from addenda.journal._api import Log
from addenda.loop._requests import FEWEST_REPLY_TOKENS, Requester
from addenda.models._api import Rules

_RENEWED_AFTER = 0.9  # of an entry's lifetime


@contextlib.asynccontextmanager
async def kept_warm(log: Log, requester: Requester, rules: Rules) -> AsyncIterator[None]:
    """While the body runs, send the last request again each time that its entry is about to expire.

    That stops once the renewals would have cost more than writing the entry again.
    """
    tokens, is_over = log.meter.reused, asyncio.Event()
    each = tokens * rules.read + FEWEST_REPLY_TOKENS * rules.output
    worth = int(tokens * (rules.write - rules.read) / each) if each else 0

    async def renew(lifetime: float) -> None:
        for _ in range(worth):
            wait = log.cache.last_used + lifetime * _RENEWED_AFTER - time.time()
            with ignoring(TimeoutError):
                await asyncio.wait_for(is_over.wait(), wait)
            if is_over.is_set() or time.time() > log.cache.last_used + lifetime:
                return
            await requester.renew_cache()

    if rules.ttl is None or tokens < rules.minimum:
        yield
        return
    renewing = asyncio.ensure_future(renew(rules.ttl))
    try:
        yield
        is_over.set()  # a renewal that is under way is waited for, so that its cost is counted
        with ignoring(ModelError):  # which is journaled, and costs at most a miss
            await renewing
    finally:
        renewing.cancel()
        await asyncio.gather(renewing, return_exceptions=True)
