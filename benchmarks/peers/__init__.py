"""Other people's ways of doing the same work, each written as its own documentation would have it."""
