import statistics
import time

THINKING_SECONDS = 0.2  # of a scripted model, where a figure depends on it


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(contestants, rounds, repeats=1, pause=0):
    """Median seconds of each. They take turns, so that a busy moment falls on all alike."""
    samples = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, work in contestants.items():
            time.sleep(pause)
            samples[name] += [timed(work) for _ in range(repeats)]
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def table(title, seconds):
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:44} {value * 1000:10.3f} ms")


def target(what, figure, at_most):
    verdict = "met" if figure <= at_most else "MISSED"
    print(f"  => {what}: {figure:.2f} (target: at most {at_most}; {verdict})")
