"""The tokens of deltas, beside a unified diff for text and JSON Patch for records.

`HISTORIES="REPOSITORY:PATH ..."` adds the last versions of files in git repositories of your own.
A `.json` file is taken as data, and any other as text.
"""

import copy
import difflib
import itertools
import json
import os
import subprocess

import jsonpatch

from addenda import Agent, lab
from addenda.lab._cache._simulator import TextTokenizer
from addenda.models import ScriptedModel
from addenda.renderers import render_delta
from addenda.renderers._dialects._dialects import body_of
from benchmarks.queues import Queue
from benchmarks.timing import target

VERSIONS = 41


def versions_of(repository, path):
    def git(*arguments):
        return subprocess.run(["git", "-C", repository, *arguments], capture_output=True).stdout

    commits = git("log", "--first-parent", f"-{VERSIONS}", "--format=%H", "--", path).split()
    texts = (git("show", f"{commit.decode()}:{path}").decode() for commit in reversed(commits))
    return [text for text in texts if text]


def compact(patch):
    return json.dumps(patch, separators=(",", ":"), ensure_ascii=False)


def unified_diff(old, new):
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), n=1)
    return "".join(itertools.islice(lines, 2, None))  # without the two lines that name the files


def compare(title, states, peer, peers_texts, at_most, count):
    tokens = {peer: sum(map(count, peers_texts)), "dialect 1": 0, "dialect 2": 0}
    for (before, after), dialect in itertools.product(itertools.pairwise(states), (1, 2)):
        delta = render_delta(before, after, dialect=dialect) or ""
        exec(delta, scope := {"session": copy.deepcopy(before)})
        assert scope["session"] == after
        tokens[f"dialect {dialect}"] += count(delta)
    print(f"\n{title}, {len(states) - 1} changes")
    for name, total in tokens.items():
        print(f"  {name:44} {total:10,} tokens")
    target(f"dialect 2 / {peer}", tokens["dialect 2"] / tokens[peer], at_most)


def queue(size, at_once, count):
    tickets = Queue(size)
    states, patches = [tickets.state()], []
    for _ in range(200):
        patches.append(compact([op for _ in range(at_once) for op in tickets.change()]))
        states.append(tickets.state())
    title = f"A sorted queue of {size} tickets, {at_once} at a time"
    compare(title, states, "JSON Patch", patches, 1.25, count)


def history(repository, path, count):
    if len(texts := versions_of(repository, path)) < 2:
        raise SystemExit(f"{repository} has no history of {path}")
    if path.endswith(".json"):
        states = [{"data": json.loads(text)} for text in texts]
        patches = (jsonpatch.make_patch(*pair).patch for pair in itertools.pairwise(states))
        compare(path, states, "JSON Patch", map(compact, filter(None, patches)), 1.25, count)
    else:
        diffs = itertools.starmap(unified_diff, itertools.pairwise(texts))
        compare(path, [{"text": text} for text in texts], "unified diff", diffs, 1.1, count)


def quiet_steps(count):
    model = ScriptedModel([{"code": "print('word ' * 200)"}] * 99 + [{"text": "done"}])
    with Agent(model, workspace=None, context_limit=200_000) as agent:
        agent.run("Print.")
    results = [m for m in lab.load(agent.session_id).prompt().messages if m.kind == "result"]
    sections = [count(message.text.removesuffix(body_of(message))) for message in results]
    print("\nSteps that print 200 words and change nothing")
    target("tokens of a section", sum(sections) / len(sections), 9)


def main():
    tokenizer = TextTokenizer()
    print(f"Counted with {tokenizer.name}")
    for size, at_once in ((20, 1), (60, 3), (500, 10)):
        queue(size, at_once, tokenizer.count)
    for named in os.environ.get("HISTORIES", "").split():
        history(*named.rsplit(":", 1), tokenizer.count)
    quiet_steps(tokenizer.count)
