"""Grammars, which llguidance compiles and follows in worker processes that a time limit can kill."""
