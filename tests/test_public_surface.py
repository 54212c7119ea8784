"""Whatever is public says what it is. The generated references pin the names and the flags."""

import inspect

import pytest

from docs.generate import public_modules


@pytest.mark.parametrize("module", public_modules(), ids=lambda module: module.__name__)
def test_a_public_module_lists_its_names_and_each_has_a_docstring(module):
    things = (getattr(module, name) for name in module.__all__)
    documented = (thing for thing in things if inspect.isclass(thing) or inspect.isfunction(thing))
    assert [thing.__name__ for thing in documented if not thing.__doc__] == []
