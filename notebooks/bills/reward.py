import re


def adds_up(completion_texts, prompts, total, **_):
    """1 for a formula that uses only the order's numbers and comes to its total."""
    orders = [messages[-1]["content"] for messages in prompts]
    return list(map(score, completion_texts, orders, total))


def score(reply, order, total):
    if not re.fullmatch(r"[1-9]([-+*][1-9]){1,2}", reply):
        return 0.0
    numbers = re.findall(r"\d", reply)
    is_repeated = len(set(numbers)) < len(numbers)
    if is_repeated or not set(numbers) <= set(re.findall(r"\d+", order)):
        return 0.0
    return float(eval(reply) == int(total))  # the pattern lets only arithmetic through
