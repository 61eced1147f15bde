"""Where responses are kept, for every router to find."""
