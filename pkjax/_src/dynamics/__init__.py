"""Models of transitions, rewards and termination that are fitted to a log, with their uncertainty."""
