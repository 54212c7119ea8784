"""Replies as servers really garble them, and the look-alikes that must not run."""

import json

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from addenda.models import Call, Reply
from addenda.renderers._instructions import NOTHING_RAN
from addenda.renderers._replies._code import code_in, without_thought
from addenda.renderers._replies._reading import Accepted, Expecting, Rejected, read_reply
from tests.models.helpers import stored
from tests.servers import END, Response, calls, chunk, failure, says
from tests.support import DONE, results

CODE = "print(6 * 7)"
ARGUMENTS = json.dumps({"code": CODE})
CALL = json.dumps({"name": "python", "arguments": {"code": CODE}})
TAGGED = f"<tool_call>{CALL}</tool_call>"
BAR = "\N{FULLWIDTH VERTICAL LINE}"

READABLE = {
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>",
    "unclosed": f"<tool_call>{CALL}",
    "python's quotes": f"<tool_call>{json.loads(CALL)!r}</tool_call>",
    "arguments as text": f"<tool_call>{json.dumps({'name': 'python', 'arguments': ARGUMENTS})}",
    "after a thought": f"<think>hm</think>\n{TAGGED}",
    "after a closed thought": f"hm</think>{TAGGED}",
    "parameters": f"<function=python><parameter=code>\n{CODE}\n</parameter></function>",
    "qwen coder": f"<tool_call>\n<function=python>\n<parameter=code>\n{CODE}\n</parameter>",
    "llama": f"<function=python>{ARGUMENTS}</function>",
    "llama's tag": "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    "bare": CALL,
    "only arguments": "<tool_call>python" + ARGUMENTS,
    "bare, indented": json.dumps(json.loads(CALL), indent=2),
    "openai's shape": json.dumps({"type": "function", "function": json.loads(CALL)}),
    "name last": json.dumps({"arguments": {"code": CODE}, "name": "python"}),
    "typed": json.dumps({"type": "function", **json.loads(CALL)}, indent=1),
    "mistral": f"[TOOL_CALLS][{CALL}]",
    "newer mistral": f"[TOOL_CALLS]python[ARGS]{ARGUMENTS}",
    "glm": f"<tool_call>python\n<arg_key>code</arg_key>\n<arg_value>{CODE}</arg_value></tool_call>",
    "harmony": f"<|channel|>commentary to=functions.python <|constrain|>json<|message|>{ARGUMENTS}",
    "kimi": f"<|tool_call_begin|>functions.python:0<|tool_call_argument_begin|>{ARGUMENTS}",
    "deepseek": f"<{BAR}tool▁call▁begin{BAR}>python<{BAR}tool▁sep{BAR}>{ARGUMENTS}",
    "dsml": f'<{BAR}DSML{BAR}tool_calls><{BAR}DSML{BAR}invoke name="python">'
    f'<{BAR}DSML{BAR}parameter name="code" string="true">{CODE}</{BAR}DSML{BAR}parameter>',
    "invoke": f'<invoke name="python">\n<parameter name="code">{CODE}</parameter>\n</invoke>',
}
DOUBTFUL = [
    f"Let me look.\n{TAGGED}",
    f"Let me look. {TAGGED} The result is 41.",
    f"A call looks like this:\n\n{TAGGED}\n\nThe server parses it.",
    f"```json\n{CALL}\n```",
    f"```tool_code\n{CODE}\n```",
    f'[python(code="{CODE}")]',
    f"<|python_tag|>{CODE}",
    f"Thought: I compute.\n<code>\n{CODE}\n</code>",
    '<tool_call>{"name": "python", "arguments": {"code": "print("x")"}}</tool_call>',
    '<tool_call>{"name": "python", "arguments": {"code": "print(',
    '{"name": "read", "arguments": {"path": "a.txt"}}',
    f"<name>python\n</parameter>\n<parameter=code>\n{CODE}\n</parameter>\n</function>",
    *(f"{words}{TAGGED}" for words in ("Let me check ", "Look? ", "我来看。", "Sure.\n    ")),
    f"Let me look. {TAGGED} the result is 41",
    f"Checking: {TAGGED} The result is 5.",
    f"{TAGGED} is how a call looks.",
    f"<tool_call> python {CODE}</tool_call>",
    ARGUMENTS,
]
ANSWERS = [
    f"The log has `{TAGGED}` in it.",
    f"It looks like this:\n```xml\n{TAGGED}\n```",
    f"It looks like this:\n```json\n{CALL}\n```\nThat is all.",
    f"The model wrote:\n> {TAGGED}",
    f"The model wrote:\n\n    {TAGGED}\n",
    f"Qwen writes {TAGGED} when it calls a tool.",
    f"For example: {TAGGED} is one call.",
    f'The line is "{TAGGED}".',
    f"<think>\n{TAGGED}\n</think>No need.",
    f"<!--\n{TAGGED}\n-->\nNothing to do.",
    "<tool_call> is the tag that it uses.",
    "The server leaked a <tool_call> tag.",
    '{"name": "Ada", "arguments": ["cost", "time"]}',
    '{"name": "python", "version": "3.11"}',
    '{"code": "E42"}',
    "Use <code>ls</code> for that.",
    "It returns Vec<ToolCall> (a list).",
    "The type is List<ToolCall>\nok",
    "Pass auto=python to it.",
    "Use this HTML:\n<code>\nfoo\n</code>",
    '<tool name="hammer">',
    '{"code": "print(1)", "lang": "py"}',
    f"Gemma writes:\n````\n```tool_code\n{CODE}\n```\n````",
    f"[THINK]maybe\n```python\n{CODE}\n```\n[/THINK]It is 42.",
]


def read(text, actions="native", **known):
    expecting = Expecting(actions=actions, tools={"read"}, **known)
    return read_reply(Reply(text), events.Place(1, 1), expecting)


@pytest.mark.parametrize("actions", ["native", "fenced"])
@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_a_call_that_was_left_as_text_runs_without_its_invented_result(text, actions):
    accepted = read(f"{text}\n<tool_response>41</tool_response>\nIt is 41.", actions)
    assert [action.code for action in accepted.actions] == [CODE]
    assert accepted.message.text == ("" if actions == "native" else f"```python\n{CODE}\n```")


@pytest.mark.parametrize("actions", ["native", "fenced"])
@pytest.mark.parametrize("text", DOUBTFUL)
def test_a_doubtful_call_neither_runs_nor_answers(text, actions):
    assert isinstance(read(text, actions), Rejected)


@pytest.mark.parametrize("actions", ["native", "fenced"])
@pytest.mark.parametrize("text", ANSWERS)
def test_an_answer_that_only_quotes_a_call_is_an_answer(text, actions):
    accepted = read(text, actions, after_rejection=True)
    assert isinstance(accepted, Accepted)
    assert accepted.actions == ()


def test_a_call_after_words_runs_when_the_model_insists_and_an_example_never():
    assert read(DOUBTFUL[0], after_rejection=True).actions[0].code == CODE
    assert read(DOUBTFUL[3], after_rejection=True).actions[0].code == CODE
    assert isinstance(read(DOUBTFUL[2], after_rejection=True), Rejected)


def test_a_call_inside_a_cell_is_only_its_text():
    code = f"text = '''\n{TAGGED}\n'''"
    assert read(f"```python\n{code}\n```", "fenced").actions[0].code == code


@pytest.mark.parametrize(
    "name",
    [
        "python<|channel|>commentary",
        "functions.python",
        "functions.python:0",
        " Python",
        "a/python",
    ],
)
def test_a_mangled_name_runs_and_is_sent_back_mended(scripted, name):
    agent, model = scripted(Reply(calls=(Call("a", name, ARGUMENTS),)), DONE)
    agent.run("go")
    assert results(model) == ["42"]
    assert model.prompts[-1].messages[1].calls[0].name == "run_python"


@pytest.mark.parametrize("name", ["not_python", "python.read", "ipython_history"])
def test_another_name_is_not_taken_for_python(scripted, name):
    agent, model = scripted(Reply(calls=(Call("a", name, ARGUMENTS),)), DONE)
    agent.run("go")
    assert "there is no tool named" in results(model)[0]


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps(ARGUMENTS),
        repr({"code": CODE}),
        ARGUMENTS + "}<|call|>",
        CALL,
        CODE,
        json.dumps({"code": f"```python\n{CODE}\n```"}),
        json.dumps({"code": f"\n```\n{CODE}\n```\n"}),
        json.dumps({"code": rf"```py\n{CODE}\n```"}),
    ],
)
def test_garbled_arguments_give_the_code(arguments):
    assert code_in(arguments) == CODE


@pytest.mark.parametrize(
    ("given", "code"),
    [
        (r"# note\nx = 1", "# note\nx = 1"),
        (r"x = 1  # one\nprint(x)", "x = 1  # one\nprint(x)"),
        (r"if x:\n\tprint('a\nb')", "if x:\n\tprint('a\\nb')"),
        (r"x = 1\nprint(\"a\\nb\")", 'x = 1\nprint("a\\nb")'),
        (r"print('a\nb')", None),
        (r"rows = text.split()  # not on \n alone", None),
        (r"path = 1  # as in C:\new", None),
        ("# note\\nx = 1\ny = 2", None),
        ('doc = """\n```python\nx\n```\n"""', None),
    ],
)
def test_line_breaks_are_restored_only_where_they_were_lost(given, code):
    assert code_in(json.dumps({"code": given})) == (code or given)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("a thought</think>the answer", "the answer"),
        ("So it is 4.\n</think>\n\nIt is 4.", "It is 4."),
        ("[THINK]hm[/THINK]It is 4.", "It is 4."),
        ("I think so </think>It is 4.", "It is 4."),
        ("Strip the **</think>** tag first.", None),
        ("The tag is:\n\n    </think>\n", None),
        ("It ends with `</think>`.", None),
        ("The tag </think> ends a thought.", None),
        ('It printed "</think>".', None),
        ("So:\n```\n</think>\n```", None),
        ("Write <think>a thought</think> first.", None),
    ],
)
def test_a_thought_is_no_part_of_the_answer(scripted, text, answer):
    assert without_thought(text) == (answer or text)


def test_the_turn_has_only_the_answer(scripted):
    agent, _ = scripted({"text": "a thought</think>the answer"})
    assert agent.run("go").answer == "the answer"


def test_the_model_is_told_that_a_rejected_reply_defined_nothing(scripted):
    agent, model = scripted(Reply("```python\nrows = 1", stop="length"), DONE, actions="fenced")
    agent.run("go")
    assert NOTHING_RAN.partition("{")[0] in results(model)[0]


# The mode of action


def props(**capabilities):
    settings = {"default_generation_settings": {"n_ctx": 8192}, "build_info": "b1"}
    return settings | {"chat_template_caps": capabilities}


def breaks(agent):
    assert lab.verify(lab.load(agent.session_id)).problem is None
    return [event.cause for event in stored(agent, events.BreakDeclared)]


def declared_tools(server):
    return ["tools" in request.body for request in server.requests]


@pytest.mark.parametrize(("parses_calls", "actions"), [(False, "fenced"), (True, "native")])
def test_the_mode_is_the_one_that_the_server_can_do(make_agent, server, parses_calls, actions):
    server.pages["/props"] = props(supports_tools=True, supports_tool_calls=parses_calls)
    server.responses = [says("hello")]
    agent = make_agent("chat:m", base_url=server.url)
    agent.run("go")
    assert agent.route.actions == actions


FENCE = f"```python\n{CODE}\n```"
NO_TOOLS = failure(400, {"error": {"message": "library/gemma:latest does not support tools"}})
NO_PARSER = failure(400, {"message": '"auto" tool choice requires --enable-auto-tool-choice'})


@pytest.mark.parametrize(
    ("responses", "native_requests"),
    [
        ([says(TAGGED + "\n41")], 1),
        ([says(DOUBTFUL[1]), says(FENCE)], 1),
        ([NO_TOOLS, says(FENCE)], 1),
        ([NO_PARSER, says(FENCE)], 1),
        ([says(FENCE + "\nIt prints 41."), says(FENCE), says(FENCE)], 2),
        ([says(""), says(""), says(FENCE)], 2),
    ],
)
def test_a_wrong_choice_is_changed_as_a_declared_break(
    make_agent, server, responses, native_requests
):
    server.responses = [*responses, says("It is 42.")]
    agent = make_agent("chat:m", base_url=server.url)
    assert agent.run("go").answer == "It is 42."
    assert [event.result for event in stored(agent, events.CellEnded)] == ["42"]
    assert sum(declared_tools(server)) == native_requests
    assert "```python fence" in server.requests[-1].body["messages"][0]["content"]
    assert breaks(agent) == ["actions"]


def test_the_corrected_mode_outlasts_a_new_effort_and_a_resume(make_agent, server):
    server.responses = [says(TAGGED), says("42"), says("again"), says("and again")]
    with make_agent("chat:m", base_url=server.url) as agent:
        agent.run("go")
        agent.set_effort("low")
        agent.run("go")
    make_agent("chat:m", base_url=server.url, session_id=agent.session_id).run("go")
    assert declared_tools(server) == [True, False, False, False]


@pytest.mark.parametrize(
    ("options", "before"), [({"actions": "native"}, []), ({}, [calls("print(1)")])]
)
def test_calls_that_were_chosen_or_have_worked_are_kept(make_agent, server, options, before):
    server.responses = [*before, says(TAGGED), says("It is 42.")]
    agent = make_agent("chat:m", base_url=server.url, **options)
    agent.run("go")
    assert stored(agent, events.CellEnded)[-1].result == "42"
    assert all(declared_tools(server))
    assert breaks(agent) == []


def test_an_example_does_not_change_the_mode_of_a_model_whose_calls_are_known_to_work(scripted):
    agent, _ = scripted({"text": DOUBTFUL[2]}, {"text": FENCE})
    assert agent.run("go").answer == FENCE
    assert (agent.route.actions, stored(agent, events.CellStarted)) == ("native", [])


def test_a_small_model_that_repeats_itself_is_stopped(make_agent, server):
    server.responses = [says(FENCE)] * 9
    turn = make_agent("chat:m-3b", base_url=server.url, actions="fenced").run("go")
    assert (turn.stop_reason, turn.steps) == ("stalled", 3)


def test_a_refusal_of_tools_is_an_error_if_the_user_chose_them(make_agent, server):
    server.responses = [NO_TOOLS]
    with pytest.raises(ModelError, match="does not support tools"):
        make_agent("chat:m", base_url=server.url, actions="native").run("go")


@pytest.mark.parametrize(
    "responses",
    [
        [says("```python\ndef double(n):\n    return 2 * n\n```")],
        [says(FENCE), says(FENCE.replace("python", "python show"))],
    ],
)
def test_code_that_is_shown_is_an_answer(make_agent, server, responses):
    server.responses = list(responses)
    agent = make_agent("chat:m", base_url=server.url)
    assert agent.run("go").stop_reason == "answered"
    assert (stored(agent, events.CellStarted), breaks(agent)) == ([], [])


def test_a_call_that_the_server_parsed_unasked_runs_as_a_fence(make_agent, server):
    server.responses = [calls(CODE), says("42")]
    make_agent("chat:m", base_url=server.url, actions="fenced").run("go")
    assert server.requests[-1].body["messages"][2] == {"role": "assistant", "content": FENCE}


# llama.cpp's own fields


def counted(text, written):
    return chunk(content=text) | {
        "timings": {"cache_n": 900, "prompt_n": 100, "predicted_n": written}
    }


def test_what_follows_a_cell_is_not_waited_for_where_counts_are_known(make_agent, server):
    server.pages["/props"] = props(supports_tool_calls=False)
    pieces = ["```python\ns = '''\n", "```\n", "'''\n", "``", "`\n\n"]
    invented = [counted(piece, n) for n, piece in enumerate(pieces, start=1)] + [60, END]
    server.responses = [Response(invented), says("done")]
    agent = make_agent("llamacpp:m", base_url=server.url, idle_timeout=5, max_retries=0)
    assert agent.run("go").answer == "done"
    assert stored(agent, events.CellStarted)[0].code == "s = '''\n```\n'''"
    usage = stored(agent, events.ReplyReceived)[0].reply.usage
    assert (usage.input, usage.cache_read, usage.output) == (1000, 900, 5)


@pytest.mark.slow
def test_reading_a_prompt_is_progress_and_not_silence(make_agent, server):
    server.pages["/props"] = props()
    reading = [
        chunk(role="assistant") | {"prompt_progress": {"total": 900, "cache": 100, "processed": n}}
        for n in (100, 300, 500, 700, 900)
    ]
    server.responses = [Response([p for part in reading for p in (part, 0.3)] + says("hi").parts)]
    agent, seen = make_agent("chat:m", base_url=server.url, idle_timeout=1, max_retries=0), []
    assert agent.run("go", on_event=seen.append).answer == "hi"
    waits = [(event.done, event.total) for event in seen if isinstance(event, events.Waiting)]
    assert waits == [(0, 800), (200, 800), (400, 800), (600, 800), (800, 800)]
    assert "waiting" not in agent.journal_path.read_text()


@pytest.mark.slow
def test_a_silent_local_server_gets_longer_for_a_longer_prompt(make_agent, server):
    server.responses = [Response([0.6, *says("hi").parts])]
    agent = make_agent("vllm:m", base_url=server.url, idle_timeout=0.3, max_retries=0)
    assert agent.run("word " * 10_000).answer == "hi"


def test_a_session_that_began_without_those_fields_resumes_without_them(make_agent, server):
    server.responses = [says("one"), says("two"), says("three")]
    with make_agent("llamacpp:m", base_url=server.url) as agent:
        agent.run("go")
    server.pages["/props"] = props()
    make_agent("llamacpp:m", base_url=server.url, session_id=agent.session_id).run("go")
    make_agent("llamacpp:m", base_url=server.url).run("go")
    assert ["return_progress" in request.body for request in server.requests] == [
        False,
        False,
        True,
    ]


def test_words_and_a_fence_of_comments_are_the_answer_once_work_is_done(scripted):
    empty = "```python\n# Nothing more to do.\n```"
    texts = [f"Let me plan.\n{empty}", empty, f"It is 42.\n\n{empty}\n"]
    agent, model = scripted(*({"text": text} for text in texts), actions="fenced")
    assert agent.run("go").answer == "It is 42."
    assert len(results(model)) == 2
