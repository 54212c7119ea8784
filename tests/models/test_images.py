"""Images on each wire, against servers that hold requests to the vendors' SDK types."""

import base64
import itertools
import re

import pytest

from addenda import events
from tests.models.helpers import stored
from tests.models.strict import Say
from tests.pictures import decoded, picture, showing
from tests.servers import calls, failure, says
from tests.support import asks_for_gist


def images_sent(request):
    found = re.findall(rb'(?:"data": ?"|base64,)(iVBOR[^"]*)', request.raw)
    return [decoded(base64.b64decode(text)).getpixel((0, 0))[0] for text in found]


@pytest.mark.slow
def test_thirty_steps_with_25_images_a_fold_and_a_resume(strict, agent_at):
    def steps(numbers):
        return [*(Say(cells=(showing(n),), thinking="hm") for n in numbers), Say("done")]

    fold = Say(cells=("fold('t1/i1-i5', 'Five were red.')",))
    strict.responses = [*steps(range(1, 13))[:-1], fold, Say(cells=("1",)), Say("done")]
    agent = agent_at(strict, vision=True, session_id="s")
    assert len(agent.run("draw", images=[picture()]).images) == 12
    agent.close()
    strict.responses = [Say(cells=("2",)), Say(cells=("3",)), *steps(range(13, 25))]
    later = agent_at(strict, vision=True, session_id="s")
    assert later.run("more").answer == "done"

    assert len(strict.requests) == 30
    assert images_sent(strict.requests[12]) == [255, *range(1, 13)]
    assert images_sent(strict.requests[-1]) == [255, *range(6, 25)]
    assert [event.cause for event in stored(later, events.BreakDeclared)] == ["fold"]
    reads = [read for _, read, _ in strict.counts]
    assert all(now > before for before, now in itertools.pairwise(reads[14:]))


def test_two_cells_images_follow_both_results(strict, agent_at):
    strict.responses = [Say(cells=(showing(1), showing(2))), Say("done")]
    assert agent_at(strict, vision=True).run("draw").answer == "done"
    assert images_sent(strict.requests[-1]) == [1, 2]


def test_a_servers_limit_on_images_is_met_by_a_fold(server, agent_at):
    cells = [calls(showing(n)) for n in range(1, 9)]

    def respond(request):
        if len(images_sent(request)) > 4:
            return failure(400, {"error": {"message": "At most 4 image(s) may be provided"}})
        if asks_for_gist(str(request.body["messages"][-1])):
            return says("They were red.")
        return cells.pop(0) if cells else says("done")

    server.respond = respond
    turn = agent_at(server, "chat:m", vision=True).run("draw")
    assert (turn.answer, len(turn.images)) == ("done", 8)
    assert images_sent(server.requests[-1])[-1] == 8
    assert sum(len(images_sent(request)) > 4 for request in server.requests) == 1


@pytest.mark.parametrize("words", ["This model does not support image input", "Invalid image"])
def test_a_refused_image_does_not_end_the_session(server, agent_at, words):
    server.responses = [failure(400, {"error": {"message": words}}), says("done")]
    agent = agent_at(server, "chat:m", vision=True)
    assert agent.run("look", images=[picture()]).answer == "done"
    assert [images_sent(request) for request in server.requests] == [[255], []]
