"""Pictures from users and cells, on their way to the user and to a model that can see."""

import io
import shutil

import PIL.Image
import pytest

from addenda import events, lab
from addenda.errors import ConfigError
from tests.pictures import decoded, picture, showing
from tests.servers import says
from tests.support import DONE, asks_for_gist, body, results


def images_in(prompt):
    return [image for message in prompt.messages for image in message.images]


@pytest.mark.slow
def test_each_way_in_which_a_cell_shows_a_picture(box, workspace):
    (workspace / "photo.webp").write_bytes(picture(kind="WEBP"))
    plot = "import matplotlib.pyplot as plt; plt.figure(figsize=(2, 2)); plt.plot([1, 2])"
    form = f"class Logo:\n    def _repr_png_(self): return {picture()!r}\nLogo()"
    ways = [f"{plot}; plt.show()", f"{plot}; plt.gcf()", showing(1), form, "display('photo.webp')"]
    for code in ways:
        cell = box.run(code)
        assert (cell.error, len(cell.images)) == (None, 1), code
        assert decoded(cell.images[0].data).size == (cell.images[0].width, cell.images[0].height)
    assert box.run("display(1, 'a')").stdout == "1\n'a'\n"
    many = box.run("\n".join(map(showing, range(12))))
    assert len(many.images) == 10
    assert "2 more images were not shown" in many.render()


def test_a_damaged_or_enormous_image_is_an_error_in_the_cell(box, workspace):
    (workspace / "cut.png").write_bytes(picture((400, 400))[:-200])
    assert "the image is damaged" in box.run("display('cut.png')").error
    huge = "from PIL import Image; display(Image.new('1', (10_000, 10_000)))"
    assert "more than 80,000,000 pixels" in box.run(huge).error
    read = box.run("Image.new('1', (10_000, 10_000)).save('huge.png'); display('huge.png')")
    assert ("more than 80,000,000 pixels" in read.error, read.stderr) == (True, "")
    (wide,) = box.run(showing(1, (6272, 400))).images
    assert (wide.width, wide.height) == (1568, 100)


def test_a_model_that_sees_gets_them_and_keeps_them_across_a_resume(scripted, workspace):
    (workspace / "a.png").write_bytes(picture(colour="blue"))
    sideways = picture((4000, 2000), kind="JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x01\0" + TURNED)
    agent, model = scripted("read('a.png')", DONE, vision=True, session_id="s")
    turn = agent.run("compare", images=[sideways])
    given, read = images_in(model.prompts[-1])
    assert (given.media_type, given.width, given.height) == ("image/jpeg", 784, 1568)
    assert turn.images == (read,)
    assert read.data == (workspace / "a.png").read_bytes()
    assert agent.tokens > 1568  # which the user's image costs alone
    agent.close()
    later, model = scripted(DONE, vision=True, session_id="s")
    later.run("", images=[workspace / "a.png"])
    assert [image.data for image in images_in(model.prompts[0])] == [given.data, *[read.data] * 2]


TURNED = b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"  # EXIF: orientation 6


def test_a_model_that_cannot_see_gets_a_line_and_the_user_the_image(scripted):
    agent, model = scripted(showing(1), DONE)
    turn = agent.run("look", images=[picture()])
    assert not images_in(model.prompts[-1])
    assert "[attached: PNG image, 40 x 30]" in body(model.prompts[0].messages[0])
    assert "shown: PNG image, 40 x 30" in results(model)[0]
    assert decoded(turn.images[0].data).getpixel((0, 0)) == (1, 0, 0)


@pytest.mark.parametrize(
    ("images", "why"),
    [
        (["missing.png"], "cannot read the image missing.png"),
        ([b"GIF89a"], "image 1: the image is damaged"),
        ([3], "a path or bytes"),
        ([picture()] * 21, "at most 20"),
    ],
)
def test_a_bad_image_starts_no_turn(scripted, images, why):
    agent, _ = scripted(DONE)
    with pytest.raises(ConfigError, match=why):
        agent.run("look", images=images)
    assert agent.run("go").number == 1


@pytest.mark.parametrize("is_lost", [True, False])
def test_images_that_are_lost_or_unseen_leave_by_a_declared_break(scripted, home, is_lost):
    agent, _ = scripted(showing(1), DONE, vision=True, session_id="s")
    agent.run("draw")
    agent.close()
    if is_lost:
        shutil.rmtree(home / "blobs.1")
    later, model = scripted(DONE, vision=is_lost, session_id="s")
    later.run("more")
    assert not images_in(model.prompts[0])
    assert "images" in [
        e.cause for e in lab.load("s").events if isinstance(e, events.BreakDeclared)
    ]
    assert "1 of the prompt's images were taken out" in later.warnings[-1]


def test_a_compaction_keeps_the_picture_that_is_being_asked_about(scripted):
    def reply(prompt):
        return {"text": "A gist."} if asks_for_gist(prompt.messages[-1].text) else DONE

    agent, model = scripted(*[reply] * 12, vision=True, context_limit=8000, session_id="s")
    for shade in range(6):
        photo = picture((1568, 1176), (shade, 0, 0))
        agent.run("What is in it?", images=[photo])
        assert images_in(model.prompts[-1])[-1].data == photo
    assert any(isinstance(event, events.Folded) for event in lab.load("s").events)
    assert images_in(lab.load("s").prompt())[-1].data == photo


def test_a_session_whose_image_has_left_the_store_verifies_and_goes_on(server, make_agent, home):
    server.responses += [says("Grey."), says("Still grey."), says("Grey again.")]
    keywords = {"base_url": server.url, "session_id": "s", "vision": True}
    PIL.Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    with make_agent("chat:m", **keywords) as agent:
        agent.run("Which colour?", images=[file.getvalue()])
    with make_agent("chat:m", **keywords) as agent:
        agent.run("And now?")
        shutil.rmtree(home / "blobs.1")
        assert agent.run("And now?").answer == "Grey again."
    assert lab.verify(lab.load("s")).ok
