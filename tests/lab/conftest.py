import pytest


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, which must raise no error and ask for nothing but itself."""
    page, problems, path = browser.new_page(), [], tmp_path / "page.html"
    own = path.as_uri(), "data:", "about:"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))

    def open_page(html, address=""):
        path.write_text(html, "utf-8")
        page.goto("about:blank")  # or a new address alone would not load the page again
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    page.close()
    assert not problems
