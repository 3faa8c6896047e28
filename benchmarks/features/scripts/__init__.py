"""The scripts that a user would write in place of a fullpipe command. They import nothing of fullpipe."""
