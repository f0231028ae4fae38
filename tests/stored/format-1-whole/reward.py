from lorasync.train.reward import is_correct


def score(completions, answer, **_):
    return [float(is_correct(messages[-1]["content"], gold)) for messages, gold in zip(completions, answer, strict=True)]
