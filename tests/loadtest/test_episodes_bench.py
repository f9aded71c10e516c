"""The benchmark of episodes, on a load too small to mean anything."""

from loadtest.bench import episodes, stacks


def test_episodes_are_compared_at_two_sizes_and_with_plain_chats(monkeypatch, tiny):
    monkeypatch.setattr(stacks, "REAL_MODEL", tiny)
    for name, value in {"EPISODES": 2, "TURNS": 4, "INPUT_WORDS": 5, "OUTPUT_TOKENS": 5}.items():
        monkeypatch.setattr(episodes, name, value)
    subjects = [list(figure.values) for figure in episodes.measure()]
    assert subjects == [["4 turns", "2 turns"]] * 2 + [["episodes", "chats"]] * 5
