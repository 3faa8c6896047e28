"""The split backward pass: weight gradients that B defers to W, and the graph boundaries between ops."""
