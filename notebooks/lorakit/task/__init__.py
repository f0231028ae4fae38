"""What is learned: the data, the rewards and evaluation. Knows nothing of TRL.

Start at `task.Task`, which plays and grades every rollout. Only who generates differs: a replica
(`remote`) for training and its evaluations, or a model in this process (`sampling`).

    the problems      tables -> prompts -> data, checked by lengths, templates, gold and overlap
    one rollout       chat, replies
    the user's code   user_process -> user_host -> loading, reward_calls, calls
    what it earns     rewards, which adds them up; the built-in ones are reward (boxed) and brief
    held-out scores   scores for the figures, held_out during a run, evaluate for notebooks
"""
