"""`addenda --mode json --print PROMPT`: what Paperclip's adapter for omp launches and reads."""

import signal


def print_mode(arguments: list[str]) -> int:
    # It waits out the slow imports, so that even a run that is stopped at once ends its stream.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from addenda.frontends._paperclip._run import run

    return run(arguments)
