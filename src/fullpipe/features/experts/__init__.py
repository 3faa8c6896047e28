"""Expert parallelism: each rank holds some of a block's experts, and tokens travel to them."""
