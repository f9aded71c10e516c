"""The benchmark of episodes, on a load too small to mean anything."""

from loadtest.bench import episodes, stacks


def test_episodes_are_compared_at_three_sizes_and_with_plain_chats(monkeypatch, tiny):
    monkeypatch.setattr(stacks, "REAL_MODEL", tiny)
    load = episodes.Load(conversations=2, turns=4, input_words=5, output_tokens=5)
    subjects = [list(figure.values) for figure in episodes.measure(load)]
    sizes = [["whole", "turns of half the length"]] * 2 + [["whole", "half the turns"]] * 2
    assert subjects == sizes + [["episodes", "chats"]] * 11
