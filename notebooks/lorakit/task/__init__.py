"""What is learned: the data, the rewards, the grader and evaluation. Knows nothing of TRL.

Every rollout is played by `tools.Toolbox` and graded by `scores`, and `calls` times the user's code in both. Only who
generates differs: a replica, in `remote`, for training and its evaluations, or this process, in `evaluate`.
"""
