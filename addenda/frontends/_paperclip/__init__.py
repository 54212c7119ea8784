"""`addenda --mode json --print PROMPT`: what Paperclip's adapter for omp launches and reads."""

import signal


def print_mode(arguments: list[str]) -> int:
    # SIGTERM waits out the slow imports, so that a run stopped at once still ends its stream.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from addenda.frontends._paperclip._run import run

    return run(arguments)
