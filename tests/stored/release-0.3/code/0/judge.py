from lorasync.task.reward import is_correct as is_right
