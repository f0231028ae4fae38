"""What is learned: the data, the rewards, the grader and evaluation. Knows nothing of TRL."""
