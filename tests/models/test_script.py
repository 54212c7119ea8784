import json

import pytest

from addenda.errors import ConfigError
from addenda.models import ScriptedModel, create_model, register_model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_script_works_however_it_was_saved(tmp_path, make_agent, encoding):
    text = json.dumps([{"text": "café"}], ensure_ascii=False, indent=1)
    (tmp_path / "s.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert make_agent(f"script:{tmp_path}/s.json").run("go").answer == "café"


def test_a_script_in_a_code_page_is_refused_and_not_guessed_at(tmp_path, make_agent):
    (tmp_path / "s.json").write_text('[\n{"text": "café"}]', "cp1252")
    with pytest.raises(ConfigError, match=r"line 2 of .*s\.json is not UTF-8"):
        make_agent(f"script:{tmp_path}/s.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{", "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON"),
        ("{}", "must be a list"),
        ('[{"text": "a"}, {"cdoe": "1"}]', "reply 2 "),
        ('[{"code": 1}]', "reply 1 "),
        (None, "cannot read the script"),
    ],
    ids=range(6),
)
def test_a_malformed_script_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "s.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        create_model(f"script:{tmp_path}/s.json")


def test_a_kind_can_be_registered(make_agent):
    register_model("echo", lambda name, settings: ScriptedModel([{"text": name}]))
    assert make_agent("echo:a:b").run("go").answer == "a:b"
