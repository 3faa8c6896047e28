"""Optional features of a pipeline. Each keeps its runtime code, lowering pass, guard and cost in one place."""
