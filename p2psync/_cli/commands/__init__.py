"""Each command's flags, checked here. What does the work is imported only then: with torch, that takes seconds."""
