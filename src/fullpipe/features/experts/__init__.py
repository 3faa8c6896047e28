"""Expert parallelism: each rank holds some of a block's experts, and all-to-alls dispatch the tokens to them."""
