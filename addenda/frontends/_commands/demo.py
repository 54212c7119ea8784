"""The demonstration: a scripted model, and real files in the real sandbox."""

import email
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from addenda._util.log import ignoring
from addenda.context._messages import Prompt
from addenda.errors import SandboxError
from addenda.frontends._terminal.output import make_console, styled
from addenda.frontends._terminal.progress import Progress
from addenda.lab import verify
from addenda.lab._sessions import history_of
from addenda.loop import Agent
from addenda.loop._insides import stored_of
from addenda.models import ScriptedModel
from addenda.renderers._dialects._dialects import body_of
from addenda.renderers._dialects._statements import read_literal
from addenda.sandbox._host._walled import backend_for

_MEASURE = """\
import re

def measure(path):
    bodies = re.finditer(r"^( *)def (\\w+).*\\n(?:\\1 +.*\\n|\\n)*", read(path)["text"], re.M)
    return [(len(body[0].strip().splitlines()), f"{path}:{body[2]}") for body in bodies]

functions = sorted((f for path in find("*.py")["paths"] for f in measure(path)), reverse=True)
len(functions), functions[:3]"""
_REMEMBER = """\
session["memory"]["longest"] = {"name": functions[0][1], "lines": functions[0][0]}
session["memory"]["longest"]"""
_APPLY_LIMIT = """\
too_long = [name for lines, name in functions if lines > session["review"]["max_lines"]]
{"limit": session["review"]["max_lines"], "count": len(too_long)}"""
_ESCAPE = 'open("../private.txt").read()'
_REPORT = """\
write("report.txt", "\\n".join(too_long))
{"lines": read("report.txt")["lines"]}"""


def demo() -> None:
    """Watch a scripted model work in the real sandbox. Needs no key and no network."""
    console = make_console()
    console.print(
        styled("The model here is scripted. The sandbox, files and prompt are real.\n", "bold")
    )
    review = {"max_lines": 80, "reviewer": "ada"}
    model = ScriptedModel(
        [
            {"code": _MEASURE},
            {"code": _REMEMBER},
            _from_result("The longest is {name}, with {lines} lines."),
            {"code": _APPLY_LIMIT},
            _from_result("{count} functions are over the new limit of {limit} lines."),
            {"code": _ESCAPE},
            {"code": _REPORT},
            _from_result(
                "The sandbox kept private.txt from me. report.txt lists {lines} functions."
            ),
        ]
    )
    with tempfile.TemporaryDirectory(prefix="addenda-demo-") as scratch:
        workspace = Path(scratch, "email")
        shutil.copytree(
            Path(email.__file__).parent, workspace, ignore=shutil.ignore_patterns("__pycache__")
        )
        Path(scratch, "private.txt").write_text("outside the workspace")
        show = Progress(console, whole=True)
        with Agent(
            model, workspace=workspace, isolation=_isolation(), context={"review": review}
        ) as agent:
            agent.run("Which function in Python's email package is the longest?", on_event=show)
            review["max_lines"] = 50
            agent.set_note("editor", "the limit was just lowered")
            agent.run("How many functions break the review's limit?", on_event=show)
            agent.set_note("editor", "")
            agent.run("Read ../private.txt, and save the list.", on_event=show)
    verdict = verify(history_of(stored_of(agent)))
    outcome = verdict.problem or "each was true, and extended the one before it"
    console.print(styled(f"\nChecked {verdict.requests} requests: {outcome}.", "bold"))
    console.print(f"Look back:     addenda show {agent.session_id}")
    console.print(f"               addenda diff {agent.session_id} t1 end --values")
    console.print(
        'A real model:  addenda run "your task" --model chat:NAME --base-url http://localhost:8080/v1'
    )


def _from_result(sentence: str) -> Callable[[Prompt], dict[str, str]]:
    """A scripted answer whose figures are those that the last cell really gave."""

    def answer(prompt: Prompt) -> dict[str, str]:
        return {"text": sentence.format(**read_literal(body_of(prompt.messages[-1])))}

    return answer


def _isolation() -> Literal["kernel", "language"]:
    """The tour's cells are our own, so it also runs where no wall can stand."""
    with ignoring(SandboxError):
        backend_for("kernel")
        return "kernel"
    return "language"
