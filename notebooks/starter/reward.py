import re


def score(completions, answer, **_):
    """Half a point for ending in plain words, and half for the right sum."""
    rewards = []
    for messages, gold in zip(completions, answer, strict=True):
        text = messages[-1]["content"]
        plain = re.search(r"so \d+$", text) is not None
        right = re.findall(r"\d+", text)[-1:] == [gold]
        rewards.append((plain + right) / 2)
    return rewards
