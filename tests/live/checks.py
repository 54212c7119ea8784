from addenda import Agent, lab
from addenda.events import RequestRetried, RequestSent


def events(history: lab.History, kind: type) -> list:
    return [event for event in history.events if isinstance(event, kind)]


def verified(agent: Agent, sent: list[bytes]) -> lab.History:
    """The agent's history, once it has passed `verify` and given back every byte that was sent."""
    history = lab.load(agent.journal_path)
    for message in history.prompt().messages:  # shown on failure, and with -rP
        print(f"--- {message.role}\n{message.text}")
    assert sent
    assert not events(history, RequestRetried)
    assert lab.verify(history) == lab.Verdict(requests=len(sent))
    assert [history.request(str(event.place)) for event in events(history, RequestSent)] == sent
    return history
